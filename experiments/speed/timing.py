"""Timing two sides in turn, so that a drifting machine treats both alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    unit: str  # What the rates count, a second.
    ours: float
    rival: str
    theirs: float
    compile_seconds: float
    note: str = ""


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(
    work: str,
    unit: str,
    count: int,
    ours: Callable[[], object],
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
) -> Row:
    """Median rates, against the fastest rival. Each side must wait for its own result."""
    first = seconds(ours)
    for rival in rivals.values():
        rival()
    sides = {"": ours, **rivals}
    samples = [{name: seconds(side) for name, side in sides.items()} for _ in range(rounds)]
    medians = {name: statistics.median(sample[name] for sample in samples) for name in sides}
    best = min(rivals, key=medians.__getitem__)
    return Row(work, unit, count / medians[""], best, count / medians[best], max(first - medians[""], 0))
