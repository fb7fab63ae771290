"""What the support says about itself: held-out scores, their scale as probabilities, and what is too far."""

import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from fsljax.classifier.photos import Photos
from fsljax.core.errors import UserError
from fsljax.learners.driver import Fitted
from fsljax.methods.sphere import unit

FOLDS = 5
REFUSALS = 0.05  # The share of photos from the classes themselves that a plain `auto` threshold gives up.
_PRIOR_LOGITS = 14.0  # By which a support photo's class leads the average other, before any is held out.
_PRIOR_SPREAD = 0.5  # Of the scale's logarithm.
SAMPLE = 2048  # Photos that are plenty for fitting one number.


class HeldOut(NamedTuple):
    """The scores of photos, each from a classifier that had seen neither it nor an identical copy."""

    rows: Int[np.ndarray, " held"]
    scores: Float[np.ndarray, "held way"]
    familiarity: Float[np.ndarray, " held"] | None  # If the learner measures it.


def cross_validate(fitted: Fitted, photos: Photos, sampled: bool = False) -> HeldOut:
    """Each fold takes every fifth photo of each class. The only photo of a class is never held out.

    If `sampled`, at most `SAMPLE` photos are scored, from as few folds as hold them.
    """
    rank, distinct = _ranks(photos)
    folds = np.where(distinct > 1, rank % FOLDS, -1)
    rows = np.flatnonzero(folds >= 0)
    if sampled:
        rows = rows[folds[rows] <= np.searchsorted(np.bincount(folds[rows]).cumsum(), SAMPLE)]
        rows = rows[_sample(len(rows))]
    scores, familiarity = np.zeros((len(rows), len(photos.classes)), np.float32), np.full(len(rows), np.nan)
    for fold in np.unique(folds[rows]):
        held = folds[rows] == fold
        scores[held], _, own = fitted.without(folds == fold)(photos.rows[rows[held]])
        familiarity[held] = np.nan if own is None else own
    return HeldOut(rows, scores, None if np.isnan(familiarity).all() else familiarity)


def softmax_scale(fitted: Fitted, photos: Photos, held: HeldOut) -> float:
    """Temperature scaling (Guo et al. 2017) with a prior, which decides alone when no photo can be held out.

    The prior also keeps the scale finite when every held-out photo is right.
    """
    if len(photos.classes) == 1:
        return 1.0
    prior = 0.0 if fitted.learner.logits else np.log(_PRIOR_LOGITS / max(_lead(fitted, photos), 1e-6))
    behind = _behind(held.scores, photos.labels[held.rows])

    def loss(log_scale: float) -> float:
        surprise = scipy.special.logsumexp(np.exp(log_scale) * behind, axis=1).sum()
        return surprise + ((log_scale - prior) / _PRIOR_SPREAD) ** 2 / 2

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(prior - 6, prior + 4)).x))


def familiarities(photos: Photos, held: HeldOut) -> Float[np.ndarray, " photo"]:
    """How familiar each different photo was while held out, from the least to the most.

    Where the learner has no measure of its own, it is the cosine with the nearest class mean. The softmax
    would not do: it only compares the classes, and may be sure of a photo that is far from all of them.
    """
    rank, distinct = _ranks(photos)
    _, rows, copies = np.unique(photos.labels * len(photos) + rank, return_index=True, return_counts=True)
    rows, copies = rows[distinct[rows] > 1], copies[distinct[rows] > 1]
    if held.familiarity is not None:
        return np.sort(held.familiarity[np.searchsorted(held.rows, rows)])
    x, labels = photos.units[rows], photos.labels[rows]
    cosines = x @ unit(photos.class_sums).T.astype(np.float32)
    cosines[np.arange(len(x)), labels] = (x * unit(photos.class_sums[labels] - copies[:, None] * x)).sum(1)
    return np.sort(cosines.max(1))


def refusals(threshold: str) -> float:
    """The rate that `auto` or `auto:10%` aims at."""
    return REFUSALS if threshold == "auto" else float(threshold.removeprefix("auto:").removesuffix("%")) / 100


def least_photos(rate: float) -> int:
    return math.ceil(round(1 / rate, 6)) - 1


def least_familiarity(held_out: Float[np.ndarray, " photo"], rate: float, way: int) -> float:
    """The conformal quantile of `familiarities`: at most `rate` of new photos of the classes fall below."""
    if not (place := min(int(round(rate * (len(held_out) + 1), 6)), len(held_out))):
        other = "add another class" if way == 1 else "give a number between 0 and 1"
        enough = math.ceil(100 / (len(held_out) + 1))
        higher = f", allow more wrong refusals, as with auto:{enough}%," if len(held_out) else ""
        raise UserError(
            f"An automatic threshold at {100 * rate:g}% needs {least_photos(rate)} different photos in "
            f"classes of two or more, and there are {len(held_out)}. Add photos{higher} or {other}."
        )
    return float(held_out[place - 1])


def _lead(fitted: Fitted, photos: Photos) -> float:
    """By how much support photos prefer their own class. It gives scores of any scale a unit."""
    rows, way = _sample(len(photos)), len(photos.classes)
    return -_behind(fitted(photos.rows[rows]).scores, photos.labels[rows]).mean() * way / (way - 1)


def _ranks(photos: Photos) -> tuple[Int[np.ndarray, " photo"], Int[np.ndarray, " photo"]]:
    """Each photo's place among the different photos of its class, and how many of those there are."""
    first = np.diff(photos.labels, prepend=-1) > 0
    new = first | (photos.digests != np.roll(photos.digests, 1))
    count = np.cumsum(new)
    return count - count[first][photos.labels], np.bincount(photos.labels[new])[photos.labels]


def _behind(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return scores.astype(np.float64) - np.take_along_axis(scores, labels[:, None], 1)


def _sample(count: int) -> Int[np.ndarray, " row"]:
    return np.linspace(0, count - 1, min(count, SAMPLE)).astype(int)
