"""What `fit`, `add` and `predict` cost as the classes grow in number.

    python -m experiments.many_classes [--classes 100 1000 10000] [--methods adapt soc]

The images are synthetic and of one patch, so embedding is cheap, but the features are as long as
DINOv2-small's. `fit` and `add` include the next answer, and so the compilation of its scoring.
"""

import argparse
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from experiments.speed.timing import seconds
from fsljax import Classifier
from fsljax.cli.process import keep_freed_memory
from fsljax.models import BackboneConfig, build_backbone

_COLUMNS = (
    "Method",
    "Classes",
    "`fit`, s",
    "`add`, s",
    "Compilations",
    "`predict`, ms a photo",
    "Peak, GB",
)


def measure(method: str, classes: int, shot: int) -> str:
    keep_freed_memory()
    rng, compiled = np.random.default_rng(0), []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    looks = rng.integers(40, 216, (classes + 2, 14, 14, 3))

    def photos(labels: np.ndarray) -> np.ndarray:
        return (looks[labels] + rng.integers(-40, 40, (len(labels), 14, 14, 3))).astype(np.uint8)

    config = BackboneConfig("dinov2", (384,) * 5, "token", image_size=14, grid=1, hidden=16)
    classifier, queries = Classifier(build_backbone(config), method), photos(rng.integers(0, classes, 512))

    def learn(labels: np.ndarray) -> float:
        support = photos(labels := labels.repeat(shot))
        return seconds(lambda: classifier.add(support, labels).predict(queries[0]))

    fitting = learn(np.arange(classes))
    learn(np.array([classes]))  # The first may meet a new batch size.
    compiled.clear()
    adding = learn(np.array([classes + 1]))
    compilations = sum(event.endswith("backend_compile_duration") for event in compiled)
    each = min(seconds(lambda: classifier.predict(queries)) for _ in range(2)) / len(queries)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures = f"{fitting:.1f} | {adding:.2f} | {compilations} | {1e3 * each:.2f} | {peak / 1e9:.1f}"
    return f"| `{method}` | {classes:,} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--classes", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--methods", nargs="+", default=["adapt", "soc"])
    parser.add_argument("--shot", type=int, default=2)
    args = parser.parse_args()
    print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    for method in args.methods:
        for classes in args.classes:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # For its own peak.
                print(pool.submit(measure, method, classes, args.shot).result(), flush=True)


if __name__ == "__main__":
    main()
