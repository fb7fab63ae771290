"""Chooses the rows that best represent the others, as MaxHerding does (Bae et al. 2024).

A row is covered to the degree that some labelled or chosen row is similar to it, under a Gaussian kernel.
Each step chooses the row that adds the most coverage, summed over all rows with their weights.

This kernel is written in NumPy, because its callers are interactive and its shapes change with every label.
It works on samples of a fixed size, so its time and memory do not grow with the pairs of rows.
"""

import numpy as np
from jaxtyping import Float, Int

_TARGETS = 2048  # The coverage is measured on at most this many rows.
_CANDIDATES = 768  # Each round chooses among at most this many rows.
_PER_ROUND = 128  # After this many choices, new samples are drawn.
_BLOCK = 1024  # The targets are compared with this many labelled rows at a time.


def cover(
    x: Float[np.ndarray, "row dim"],
    weights: Float[np.ndarray, " row"],
    labelled: Float[np.ndarray, "labelled dim"],
    count: int,
    among: Int[np.ndarray, " eligible"] | None = None,
) -> Int[np.ndarray, " chosen"]:
    """Returns the indices of up to `count` rows of `x`, in the order in which they were chosen.

    `among` limits both the rows that may be chosen and those that are to be covered. The kernel's bandwidth
    is the mean squared distance between the rows. The same input always gives the same result.
    """
    rng = np.random.default_rng(0)
    remaining = np.arange(len(x)) if among is None else among
    count, chosen = min(count, len(remaining)), np.empty(0, int)
    weights = np.maximum(weights, 1e-6).astype(np.float32)
    while len(chosen) < count:
        targets, importance = _sample(remaining, weights[remaining], rng)
        centre = x[targets].mean(0)
        points = x[targets] - centre
        bandwidth = max(2 * float(np.square(points).sum(1).mean()), 1e-12)
        covered = np.zeros(len(targets), np.float32)
        for known in labelled, x[chosen]:
            for start in range(0, len(known), _BLOCK):
                nearness = _kernel(known[start : start + _BLOCK] - centre, points, bandwidth)
                covered = np.maximum(covered, nearness.max(0))
        candidates = np.sort(rng.permutation(len(targets))[:_CANDIDATES])
        steps = min(count - len(chosen), _PER_ROUND, len(candidates))
        best = _greedy(_kernel(points[candidates], points, bandwidth), importance, covered, steps)
        chosen = np.concatenate([chosen, targets[candidates[best]]])
        remaining = np.setdiff1d(remaining, chosen)
    return chosen


def _sample(
    rows: Int[np.ndarray, " row"], weights: Float[np.ndarray, " row"], rng: np.random.Generator
) -> tuple[Int[np.ndarray, " target"], Float[np.ndarray, " target"]]:
    """Returns at most `_TARGETS` rows, and weights under which sums over them estimate those over all rows.

    This is priority sampling (Duffield et al. 2007), which keeps the heavy rows however few they are.
    """
    if len(rows) <= _TARGETS:
        return rows, weights
    priorities = weights / (1 - rng.random(len(rows), np.float32))
    cut, *kept = np.argpartition(priorities, -_TARGETS - 1)[-_TARGETS - 1 :]
    return rows[kept], np.maximum(weights[kept], priorities[cut])


def _kernel(
    a: Float[np.ndarray, "a dim"], b: Float[np.ndarray, "b dim"], bandwidth: float
) -> Float[np.ndarray, "a b"]:
    distances = np.square(a).sum(1)[:, None] - 2 * (a @ b.T) + np.square(b).sum(1)
    return np.exp(-np.maximum(distances, 0) / bandwidth)


def _greedy(
    kernel: Float[np.ndarray, "candidate target"],
    weights: Float[np.ndarray, " target"],
    covered: Float[np.ndarray, " target"],
    count: int,
) -> list[int]:
    """Returns `count` candidates, each of which adds the most weighted coverage in its turn."""
    gains = (np.maximum(kernel - covered, 0) @ weights).astype(np.float64)
    chosen = []
    for _ in range(count):
        chosen.append(best := int(gains.argmax()))
        gains[best] = -np.inf
        # Only the targets whose coverage rises change any gain, and they soon become few.
        risen = np.flatnonzero(kernel[best] > covered)
        before, after = covered[risen], kernel[best, risen]
        gains -= (np.clip(kernel[:, risen], before, after) - before) @ weights[risen]
        covered = np.maximum(covered, kernel[best])
    return chosen
