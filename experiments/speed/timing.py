"""Timing two sides in turn, so that a drifting machine treats both alike."""

import dataclasses
import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from fsljax.core import sharding

T = TypeVar("T")
Side = Callable[[], object]  # Does the work once, and waits for its result.


@dataclasses.dataclass(frozen=True)
class Effort:
    rounds: int
    tiny: bool  # Sizes that show only that the code runs.

    def pick(self, tiny: T, cpu: T, accelerator: T) -> T:
        return tiny if self.tiny else accelerator if sharding.on_accelerator() else cpu


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    unit: str  # What the rates count, a second.
    ours: float
    rivals: Mapping[str, float | None]  # None for one that is not installed.
    compile_seconds: float | None = None

    def cells(self) -> list[str]:
        """There is one ratio for each rival, in their order."""
        rivals = [
            f"{_figure(rate)}, {name}" if rate else f"{name} is not installed"
            for name, rate in self.rivals.items()
        ]
        return [
            self.work,
            f"{_figure(self.ours)} {self.unit}/s",
            "; ".join(rivals),
            "; ".join(f"{self.ours / rate:.2f}" for rate in self.rivals.values() if rate),
            "" if self.compile_seconds is None else f"{self.compile_seconds:.0f}",
        ]


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def seconds(work: Side) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(work: str, unit: str, count: int, ours: Side, rivals: Mapping[str, Side | None], rounds: int) -> Row:
    return race_each(unit, count, {work: ours}, rivals, rounds)[0]


def race_each(
    unit: str, count: int, ours: Mapping[str, Side], rivals: Mapping[str, Side | None], rounds: int
) -> list[Row]:
    """Returns a row for each of our sides, with median rates that leave out the first call of each side."""
    sides = {**ours} | {name: side for name, side in rivals.items() if side}
    first = {name: seconds(side) for name, side in sides.items()}
    samples = [{name: seconds(side) for name, side in sides.items()} for _ in range(rounds)]
    medians = {name: statistics.median(sample[name] for sample in samples) for name in sides}
    rates = {name: count / medians[name] if name in sides else None for name in rivals}
    return [
        Row(work, unit, count / medians[work], rates, max(first[work] - medians[work], 0)) for work in ours
    ]
