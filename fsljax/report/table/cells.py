"""One method at one shot, over its seeds, and its difference from another."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from fsljax.evaluation.statistics import mean_and_interval
from fsljax.report.table.entries import Entry


class Difference(NamedTuple):
    mean: float
    ci95: float
    paired: bool
    over: str  # What the interval is taken over: "seeds" or "episodes".


@dataclasses.dataclass
class Cell:
    entries: list[Entry] = dataclasses.field(default_factory=list)

    def add(self, entry: Entry) -> None:
        """The same weights on the same episodes count once."""

        def draw(entry: Entry) -> tuple[object, ...]:
            return entry.protocol.get("weights_fingerprint"), entry.protocol["seed"]

        twin = next((i for i, other in enumerate(self.entries) if draw(other) == draw(entry)), None)
        if twin is None:
            self.entries.append(entry)
        elif entry.scored and not self.entries[twin].scored:
            self.entries[twin] = entry

    @property
    def trainings(self) -> int:
        return len({entry.recipe.seed for entry in self.entries})

    @property
    def by_seed(self) -> Float[np.ndarray, " seed"]:
        """The accuracy for each training seed or, if there is only one, for each seed of the episodes."""
        seeds = np.array([e.recipe.seed if self.trainings > 1 else e.protocol["seed"] for e in self.entries])
        accuracies = np.array([entry.row["accuracy"] for entry in self.entries])
        return np.array([accuracies[seeds == seed].mean() for seed in np.unique(seeds)])

    @property
    def accuracy(self) -> float:
        return float(self.by_seed.mean())

    @property
    def spread(self) -> float | None:
        return float(self.by_seed.std(ddof=1)) if len(self.by_seed) > 1 else None

    @property
    def ci95(self) -> float:
        """Over episodes, of a typical seed."""
        return float(np.mean([entry.row["ci95"] for entry in self.entries]))

    def minus(self, other: "Cell") -> Difference:
        mean, ours, theirs = self.accuracy - other.accuracy, self._in_order(), other._in_order()
        if _seeds(ours) == _seeds(theirs) and all(map(_same_episodes, ours, theirs)):
            if len(self.by_seed) > 1:
                return Difference(mean, mean_and_interval(self.by_seed - other.by_seed)[1], True, "seeds")
            if len(ours) == 1 and ours[0].row.get("paired") and _stored_pair(ours[0], theirs[0]):
                return Difference(mean, ours[0].row["paired"]["ci95"], True, "episodes")
        if len(self.by_seed) > 1 and len(other.by_seed) > 1:
            return Difference(mean, _welch(self.by_seed, other.by_seed), False, "seeds")
        if all(entry.scored and _same_episodes(entry, ours[0]) for entry in ours + theirs) and ours[0].scored:
            a, b = (np.mean([e.scored.accuracies for e in side if e.scored], 0) for side in (ours, theirs))
            return Difference(mean, mean_and_interval(a - b)[1], True, "episodes")
        return Difference(mean, float(np.hypot(self.ci95, other.ci95)), False, "episodes")

    def _in_order(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: (entry.recipe.seed or 0, entry.protocol["seed"]))


def _seeds(entries: list[Entry]) -> list[tuple[int | None, int]]:
    return [(entry.recipe.seed, entry.protocol["seed"]) for entry in entries]


def _same_episodes(a: Entry, b: Entry) -> bool:
    if a.scored and b.scored:
        return a.scored.episodes == b.scored.episodes
    return a.file == b.file and a.row.get("data") == b.row.get("data")


def _stored_pair(entry: Entry, baseline: Entry) -> bool:
    return entry.file == baseline.file and entry.row["paired"]["against"] == baseline.row["method"]


def _welch(a: Float[np.ndarray, " n"], b: Float[np.ndarray, " m"]) -> float:
    """Half the width of the 95% interval for the difference of two independent samples' means."""
    counts = np.array([len(a), len(b)])
    variances = np.array([a.var(ddof=1), b.var(ddof=1)]) / counts
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return float(scipy.special.stdtrit(freedom, 0.975) * variances.sum() ** 0.5)
