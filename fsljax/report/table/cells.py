"""Pools the results of one method at one shot over seeds, and compares them with another method's."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from fsljax.core.statistics import mean_and_interval
from fsljax.report.table.entries import ResultEntry


class Difference(NamedTuple):
    """A difference in accuracy, with the half-width of its 95% interval."""

    mean: float
    ci95: float
    paired: bool
    over: str  # What the interval is taken over: "seeds" or "episodes".


class Cell:
    """The results of one backbone recipe and method at one shot, which differ only in their seeds."""

    def __init__(self, entries: Iterable[ResultEntry]):
        """Keeps one entry for each backbone and seed of episodes, preferring per-episode accuracies."""
        draws: dict[tuple[object, ...], ResultEntry] = {}
        for entry in entries:
            draw = entry.protocol.get("weights_fingerprint"), entry.protocol["seed"]
            if draw not in draws or (entry.scored and not draws[draw].scored):
                draws[draw] = entry
        self.entries = list(draws.values())

    @functools.cached_property
    def trainings(self) -> int:
        """The number of distinct training seeds."""
        return len({entry.recipe.seed for entry in self.entries})

    @functools.cached_property
    def by_seed(self) -> Float[np.ndarray, " seed"]:
        """The accuracy for each training seed or, if there is only one, for each seed of the episodes."""
        seeds = np.array([e.recipe.seed if self.trainings > 1 else e.protocol["seed"] for e in self.entries])
        accuracies = np.array([entry.row["accuracy"] for entry in self.entries])
        return np.array([accuracies[seeds == seed].mean() for seed in np.unique(seeds)])

    @property
    def accuracy(self) -> float:
        return float(self.by_seed.mean())

    @functools.cached_property
    def spread(self) -> float | None:
        """The sample standard deviation over seeds, or None if there is only one seed."""
        return float(self.by_seed.std(ddof=1)) if len(self.by_seed) > 1 else None

    @property
    def ci95(self) -> float:
        """The half-width of the 95% interval over episodes, averaged over the entries."""
        return float(np.mean([entry.row["ci95"] for entry in self.entries]))

    def minus(self, other: "Cell") -> Difference:
        """Returns this cell's accuracy minus the other's, with the first of these intervals that applies.

        If the cells share their seeds and episodes, the interval is paired over seeds or, for a single entry,
        is the paired interval that its results file stores. If both have several seeds, it is Welch's
        interval. If all entries have per-episode accuracies on the same episodes, it is paired over episodes.
        Otherwise the cells' own intervals are combined as independent.
        """
        mean = self.accuracy - other.accuracy
        ours, theirs = self._in_order(), other._in_order()
        if _seeds(ours) == _seeds(theirs) and all(map(_same_episodes, ours, theirs)):
            if len(self.by_seed) > 1:
                _, ci95 = mean_and_interval(self.by_seed - other.by_seed)
                return Difference(mean, ci95, paired=True, over="seeds")
            if len(ours) == 1 and ours[0].row.get("paired") and _stored_pair(ours[0], theirs[0]):
                return Difference(mean, ours[0].row["paired"]["ci95"], paired=True, over="episodes")
        if len(self.by_seed) > 1 and len(other.by_seed) > 1:
            return Difference(mean, _welch(self.by_seed, other.by_seed), paired=False, over="seeds")
        if all(entry.scored and _same_episodes(entry, ours[0]) for entry in ours + theirs) and ours[0].scored:
            a, b = (np.mean([e.scored.accuracies for e in side if e.scored], 0) for side in (ours, theirs))
            return Difference(mean, mean_and_interval(a - b)[1], paired=True, over="episodes")
        return Difference(mean, float(np.hypot(self.ci95, other.ci95)), paired=False, over="episodes")

    def _in_order(self) -> list[ResultEntry]:
        return sorted(self.entries, key=lambda entry: (entry.recipe.seed or 0, entry.protocol["seed"]))


def _seeds(entries: list[ResultEntry]) -> list[tuple[int | None, int]]:
    return [(entry.recipe.seed, entry.protocol["seed"]) for entry in entries]


def _same_episodes(a: ResultEntry, b: ResultEntry) -> bool:
    if a.scored and b.scored:
        return a.scored.episodes == b.scored.episodes
    return a.file == b.file and a.row.get("data") == b.row.get("data")


def _stored_pair(entry: ResultEntry, baseline: ResultEntry) -> bool:
    """Returns whether the paired difference that `entry` stores was taken against `baseline`."""
    return entry.file == baseline.file and entry.row["paired"]["against"] == baseline.row["method"]


def _welch(a: Float[np.ndarray, " n"], b: Float[np.ndarray, " m"]) -> float:
    """Returns the half-width of Welch's 95% interval for the difference of two independent means."""
    counts = np.array([len(a), len(b)])
    variances = np.array([a.var(ddof=1), b.var(ddof=1)]) / counts
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return float(scipy.special.stdtrit(freedom, 0.975) * variances.sum() ** 0.5)
