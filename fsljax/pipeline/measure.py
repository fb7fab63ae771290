"""Times a sample of some work, to project the whole. With several hosts, all go by the leader's clock."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax

from fsljax.core import sharding
from fsljax.training.clock import Clock

SAMPLE_SECONDS = 4.0  # For work whose rate is steady from the start.
TRAINING_SECONDS = 24.0
_FEWEST_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float = 0
    compiling: float = 0  # Further seconds, which work that is repeated takes only once.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.compiling + other.compiling)

    def __mul__(self, times: float) -> "Cost":
        return Cost(self.seconds * times, self.compiling)

    @property
    def total(self) -> float:
        return self.seconds + self.compiling


def timed(work: Callable[[], Any]) -> Cost:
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
    compiling, reached = 0.0, -math.inf
    for start, end in sorted(spans):  # Tracing one function can hold the tracing of others.
        compiling, reached = compiling + max(end - max(start, reached), 0), max(reached, end)
    return Cost(*sharding.agree([max(seconds - compiling, 0), compiling]))


def grown(sample: Callable[[int], Cost], least: int, most: int) -> tuple[Cost, int]:
    """The cost and size of a sample that takes long enough for its fixed costs not to count, or of all."""
    size, compiling = min(least, most), 0.0
    while True:
        cost = sample(size)
        compiling = max(compiling, cost.compiling)
        if size == most or cost.seconds >= SAMPLE_SECONDS / 2:
            return Cost(cost.seconds, compiling), size
        size = min(math.ceil(size * SAMPLE_SECONDS / max(cost.seconds, 1e-3)), most)


class Stopwatch(Clock):
    """Ends a training stage once its rate is steady."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: list[tuple[float, float]] = []  # After each step: the time, and that spent on input.
        self._asking = _FEWEST_STEPS

    def enough(self, steps: int) -> bool:
        self._marks.append((time.perf_counter(), self.spent["input"]))
        if steps < self._asking:
            return False
        self._asking = steps + 1 + steps // 16  # Seldom, since hosts must meet to agree.
        return sharding.agree(self._marks[-1][0] - self._marks[0][0] >= TRAINING_SECONDS)

    @property
    def steps(self) -> int:
        return len(self._marks)

    def rate(self) -> tuple[float, float]:
        """Seconds a step, and the share of them spent waiting for input.

        The first quarter is left out. It warms up, and lives on batches that were queued beforehand.
        """
        steady = self._marks[self.steps // 4 :]
        seconds, waited = (last - first for last, first in zip(steady[-1], steady[0], strict=True))
        return (seconds / (len(steady) - 1), waited / seconds) if seconds else (0, 0)
