"""Measures how a training stage spends its time."""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    """Times a stage for its log. A rehearsal uses a clock of its own, which ends the stage early."""

    def __init__(self) -> None:
        self.spent = {"input": 0.0, "validation": 0.0}  # Seconds so far.
        self._lap = self._reading(0)

    @contextlib.contextmanager
    def timing(self, what: str) -> Iterator[None]:
        """Adds the duration of the block to `spent[what]`."""
        start = time.perf_counter()
        yield
        self.spent[what] = self.spent.get(what, 0) + time.perf_counter() - start

    def start(self) -> None:
        self._lap = self._reading(0)

    def enough(self, steps: int) -> bool:
        """Returns whether to end the stage after this many steps. Every host must give the same answer."""
        return False

    def lap(self, steps: int, batch_size: int) -> dict[str, float]:
        """Returns the throughput since the last lap, and the share of that time spent waiting for input.

        Time that saving a checkpoint takes from training is included. Time spent on validation is not.
        """
        before, self._lap = self._lap, self._reading(steps)
        done, seconds, waited = (now - then for now, then in zip(self._lap, before, strict=True))
        return {"images_per_second": done * batch_size / seconds, "input_wait": waited / seconds}

    def _reading(self, steps: int) -> tuple[int, float, float]:
        """Returns the steps done, the time without validation, and the time spent waiting for input."""
        return steps, time.perf_counter() - self.spent["validation"], self.spent["input"]
