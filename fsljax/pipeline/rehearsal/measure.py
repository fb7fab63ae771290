"""Times a sample of some work, so that the time of the whole can be projected.

With several hosts, the leader's clock decides how large a sample is, so that all hosts do the same work.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax

from fsljax.core import sharding
from fsljax.training.clock import Clock

SAMPLE_SECONDS = 4.0  # The duration that `grown` aims for. It suits work whose rate is steady from the start.
TRAINING_SECONDS = 24.0  # How long `Stopwatch` lets a stage train.
_FEWEST_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Cost:
    """The time that some work takes, with compilation counted separately.

    Multiplying a cost scales only `seconds`, because repeated work is compiled once.
    """

    seconds: float = 0
    compiling: float = 0  # The seconds spent compiling, which are not included in `seconds`.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.compiling + other.compiling)

    def __mul__(self, times: float) -> "Cost":
        return Cost(self.seconds * times, self.compiling)

    @property
    def total(self) -> float:
        return self.seconds + self.compiling


def timed(work: Callable[[], Any]) -> Cost:
    """Calls `work`, and returns its duration, split into JAX's compilation and the rest."""
    spans = []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)  # type: ignore[arg-type]
    try:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)  # type: ignore[arg-type]
    # Tracing one function can include the tracing of others, so overlapping spans are counted only once.
    compiling, counted_until = 0.0, -math.inf
    for start, end in sorted(spans):
        compiling += max(end - max(start, counted_until), 0)
        counted_until = max(counted_until, end)
    return Cost(*sharding.broadcast_from_leader([max(seconds - compiling, 0), compiling]))


def grown(sample: Callable[[int], Cost], least: int, most: int) -> tuple[Cost, int]:
    """Times ever larger samples until fixed costs are negligible. Returns the last one's cost and size.

    `sample(size)` does the work and returns its cost. The size starts at `least` and never exceeds `most`.
    The returned compilation time is the longest of any sample, because later samples may reuse compiled
    programs.
    """
    size, compiling = min(least, most), 0.0
    while True:
        cost = sample(size)
        compiling = max(compiling, cost.compiling)
        if size == most or cost.seconds >= SAMPLE_SECONDS / 2:
            return Cost(cost.seconds, compiling), size
        size = min(math.ceil(size * SAMPLE_SECONDS / max(cost.seconds, 1e-3)), most)


class Stopwatch(Clock):
    """A clock that ends a training stage early, once it has run long enough to measure a steady rate."""

    def __init__(self) -> None:
        super().__init__()
        # For each step, the time at its end, and the seconds spent waiting for input until then.
        self._marks: list[tuple[float, float]] = []
        self._next_check = _FEWEST_STEPS

    def enough(self, steps: int) -> bool:
        self._marks.append((time.perf_counter(), self.spent["input"]))
        if steps < self._next_check:
            return False
        self._next_check = steps + 1 + steps // 16  # Checks get rarer, because each synchronises the hosts.
        return sharding.broadcast_from_leader(self._marks[-1][0] - self._marks[0][0] >= TRAINING_SECONDS)

    @property
    def steps(self) -> int:
        return len(self._marks)

    def rate(self) -> tuple[float, float]:
        """Returns the seconds that a step takes, and the share of that time spent waiting for input.

        The first quarter of the steps is left out, because it warms up and uses batches that were queued in
        advance.
        """
        steady = self._marks[self.steps // 4 :]
        seconds, waited = (last - first for last, first in zip(steady[-1], steady[0], strict=True))
        return (seconds / (len(steady) - 1), waited / seconds) if seconds else (0, 0)
