"""Compares classifiers that were scored on the same test photos."""

import dataclasses
from typing import NamedTuple

from fsljax.classifier.intervals import difference_interval
from fsljax.classifier.scoring import Score


class PairedGain(NamedTuple):
    """How much more accurate one classifier is than another on the same photos."""

    points: float  # The difference between the accuracies, in percentage points.
    interval: tuple[float, float]  # Its 95% interval.
    gained: int  # The photos that only this classifier gets right.
    lost: int  # The photos that only the other gets right.


@dataclasses.dataclass(frozen=True)
class ScoredChoice:
    """One choice of method and backbone, with its score and its time."""

    settings: dict[str, str]  # The method and the backbone, and the quality if one was given.
    score: Score
    fit_seconds: float
    score_seconds: float

    def gain_over(self, other: "ScoredChoice") -> PairedGain:
        """Returns the paired difference from another choice that was scored on the same photos."""
        pairs = list(zip(self.score.correct, other.score.correct, strict=True))
        gained, lost = pairs.count((True, False)), pairs.count((False, True))
        return PairedGain(
            points=100 * (gained - lost) / len(pairs),
            interval=difference_interval(gained, lost, len(pairs)),
            gained=gained,
            lost=lost,
        )

    def describe(self, first: "ScoredChoice") -> dict[str, object]:
        """Returns an entry of the `results` that `fsljax score --json` writes."""
        return {
            **self.settings,
            **self.score.describe(),
            "fit_seconds": self.fit_seconds,
            "score_seconds": self.score_seconds,
            "gain": None if self is first else self.gain_over(first)._asdict(),
        }
