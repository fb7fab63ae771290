"""Each stage's time and peak memory in a COSOC run, and again with ten times the images. Needs Linux.

    python -m experiments.scaling FOLDER

The images are synthetic noise, packed. Each training stage takes one epoch, and times include compiling.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from experiments.kill_and_resume import position
from fsljax.core.columns import markdown_table
from fsljax.data.sources import open_dataset
from fsljax.data.sources.packed import pack

FSLJAX = [sys.executable, "-m", "fsljax.main"]
EACH, BATCH = 128, 64  # Images in a class, and in a batch of the demo.


def write_images(root: Path, classes: int) -> None:
    rng = np.random.default_rng(0)
    for split, count in ("train", classes), ("val", 5), ("test", classes):
        for label in range(count):
            (folder := root / split / f"{split}{label}").mkdir(parents=True)
            for index, pixels in enumerate(rng.integers(0, 256, (EACH, 64, 64, 3), np.uint8)):
                Image.fromarray(pixels).save(folder / f"{index}.jpg")


def measure(folder: Path, classes: int) -> dict[str, tuple[float, float]]:
    """Each stage's seconds, and the process's peak megabytes when it ends."""
    write_images(folder / "images", classes)
    pack(open_dataset(str(folder / "images")), folder / "packed")
    flags = ["--config=cosoc:demo", f"--data={folder / 'packed'}", f"--workdir={folder / 'run'}"]
    for stage in "pretrain", "train":
        flags += [f"--config.{stage}.steps={classes * EACH // BATCH}", f"--config.{stage}.validation.every=0"]
    flags += ["--config.runtime.log_every=1", "--config.cos.crops=10"]
    stages: dict[str, tuple[float, float]] = {}
    with subprocess.Popen([*FSLJAX, *flags], stdout=subprocess.DEVNULL) as process:
        before = time.monotonic()
        while peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            stage, now = position(folder / "run")[0], time.monotonic()
            stages[stage] = stages.get(stage, (0, 0))[0] + now - before, int(peak[1]) * 1024 / 1e6
            before = now
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit("The run failed.")
    return stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one, for the images and runs")
    parser.add_argument("--classes", type=int, default=16, help="base and test classes of the smaller set")
    args = parser.parse_args()
    sizes = args.classes, 10 * args.classes
    small, large = (measure(args.folder / str(classes), classes) for classes in sizes)
    lines = [
        [name, *("{:.0f} s, {:.0f} MB".format(*each[name]) for each in (small, large))] for name in small
    ]
    print(markdown_table(["stage", *(f"{classes * EACH:,} images" for classes in sizes)], lines))


if __name__ == "__main__":
    main()
