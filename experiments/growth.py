"""How the time and memory of `predict` and `score` grow with the classes, the photos a class and the queries.

    python -m experiments.growth [--classes 100 1000 10000] [--shots 20 200 2000] [--queries 200 2000 20000]

The images are synthetic and of one patch, so embedding costs almost nothing and hides no other cost, but the
features are as long as DINOv2-small's. Each command runs in a process of its own. The figures are CPU seconds
without compilation, and peak memory, both above those of the same command on two classes of ten photos.
Run it on one core, as with `taskset -c 0`, since compilation is timed by the clock.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from fsljax import cli
from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import save_weights

_SIDE = 14
FIT = "predict queries --support support --backbone ../backbone.safetensors --save saved.npz"
COMMANDS = {
    "Fit, with `--threshold auto` and `--report`": f"{FIT} --threshold auto --report report.html",
    "Add a class": "predict --classifier saved.npz --support more --save added.npz",
    "`predict`": "predict queries --classifier saved.npz",
    "`score`": "score queries --classifier saved.npz",
}


def write_images(folder: Path, labels: np.ndarray, rng: np.random.Generator) -> None:
    """Writes an image for each label: its class's pattern, under noise."""
    for index, label in enumerate(labels):
        pattern = np.random.default_rng(label).integers(60, 196, (_SIDE, _SIDE, 3))
        (folder / f"class{label}").mkdir(parents=True, exist_ok=True)
        pixels = pattern + rng.integers(-60, 60, pattern.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"class{label}" / f"{index}.bmp")


def run(command: str, folder: Path) -> tuple[float, float]:
    """Runs a command, and returns its CPU seconds without compilation and the process's peak memory in MB."""
    events: list[tuple[str, float]] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, took, **_: events.append((name, took)))
    start = time.process_time()
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        if cli.main(command.split()):
            raise SystemExit(f"fsljax {command} failed.")
    compiling = sum(took for name, took in events if name.endswith("backend_compile_duration"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.process_time() - start - compiling, peak / 1e6


def measure(root: Path, classes: int, shot: int, queries: int) -> np.ndarray:
    """Returns the seconds and the memory of each command, on a task of this size."""
    folder, rng = Path(tempfile.mkdtemp(dir=root)), np.random.default_rng(0)
    write_images(folder / "support", np.arange(classes).repeat(shot), rng)
    write_images(folder / "queries", np.arange(queries) % classes, rng)
    write_images(folder / "more", np.array([classes, classes]), rng)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return np.array([pool.submit(run, command, folder).result() for command in COMMANDS.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--classes", type=int, nargs="*", default=[100, 1000, 10_000], help="of 2 photos")
    parser.add_argument("--shots", type=int, nargs="*", default=[20, 200, 2000], help="in 10 classes")
    parser.add_argument("--queries", type=int, nargs="*", default=[200, 2000, 20_000])
    args = parser.parse_args()
    sizes = [
        *((classes, 2, 200) for classes in args.classes),
        *((10, shot, 200) for shot in args.shots),
        *((10, 20, queries) for queries in args.queries),
    ]
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        config = BackboneConfig("dinov2", (384,) * 5, "token", image_size=_SIDE, grid=1, hidden=16)
        save_weights(build_backbone(config), root / "backbone.safetensors")
        start_up = measure(root, classes=2, shot=10, queries=4)
        header = ["Classes", "Photos a class", "Queries", *COMMANDS]
        print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")

        def show(size: tuple[object, ...], costs: np.ndarray) -> None:
            cells = [*map(str, size), *(f"{seconds:.1f} s, {memory:,.0f} MB" for seconds, memory in costs)]
            print(f"| {' | '.join(cells)} |", flush=True)

        show(("Start-up", "", ""), start_up)
        for classes, shot, queries in dict.fromkeys(sizes):
            show((classes, shot, queries), measure(root, classes, shot, queries) - start_up)


if __name__ == "__main__":
    main()
