"""Cross-validates a classifier on its support, to calibrate its probabilities and its rejection threshold.

A photo's familiarity is an in-distribution score: it is low for a photo that is far from every class.
"""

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
REFUSALS = 0.05  # The false rejection rate that a plain `auto` threshold aims at.
# The prior expects a support photo's own logit to exceed the mean of the others by this much.
_PRIOR_MARGIN = 14.0
_PRIOR_SPREAD = 0.5  # The prior's standard deviation, for the logarithm of the scale.
SAMPLE = 2048  # This many photos are plenty for fitting the softmax scale, a single number.


class HeldOut(NamedTuple):
    """Cross-validated scores. Each comes from a classifier that saw neither the photo nor an exact copy."""

    rows: Int[np.ndarray, " held"]  # The indices of the held-out photos.
    scores: Float[np.ndarray, "held way"]
    familiarity: Float[np.ndarray, " held"] | None  # None unless the learner has its own measure.


def cross_validate(fitted: Fitted, photos: Photos, sampled: bool = False) -> HeldOut:
    """Scores the support photos by stratified five-fold cross-validation.

    Each fold takes every fifth distinct photo of each class, with its exact copies. The only distinct photo
    of a class is never held out. If `sampled`, at most `SAMPLE` photos are scored, from as few folds as
    possible.
    """
    rank, distinct = _ranks(photos)
    folds = np.where(distinct > 1, rank % FOLDS, -1)
    rows = np.flatnonzero(folds >= 0)
    if sampled:
        rows = rows[folds[rows] <= np.searchsorted(np.bincount(folds[rows]).cumsum(), SAMPLE)]
        rows = rows[_evenly_spaced(len(rows))]
    scores = np.zeros((len(rows), len(photos.classes)), np.float32)
    familiarity = np.full(len(rows), np.nan)
    for fold in np.unique(folds[rows]):
        held = folds[rows] == fold
        answers = fitted.without(folds == fold)(photos.rows[rows[held]])
        scores[held] = answers.scores
        familiarity[held] = np.nan if answers.familiarity is None else answers.familiarity
    return HeldOut(rows, scores, None if np.isnan(familiarity).all() else familiarity)


def softmax_scale(fitted: Fitted, photos: Photos, held: HeldOut) -> float:
    """Returns the inverse temperature that turns scores into calibrated probabilities.

    This is temperature scaling (Guo et al. 2017) on the held-out scores, with a Gaussian prior on the
    logarithm of the scale. The prior decides alone when no photo can be held out, and keeps the scale finite
    when every held-out photo is classified correctly.
    """
    if len(photos.classes) == 1:
        return 1.0
    prior = 0.0  # Scores that are logits already need no scaling, so the prior's mean log scale is 0.
    if not fitted.learner.logits:
        prior = np.log(_PRIOR_MARGIN / max(_mean_margin(fitted, photos), 1e-6))
    relative = _relative_to_true_class(held.scores, photos.labels[held.rows])

    def loss(log_scale: float) -> float:
        cross_entropy = scipy.special.logsumexp(np.exp(log_scale) * relative, axis=1).sum()
        return cross_entropy + ((log_scale - prior) / _PRIOR_SPREAD) ** 2 / 2

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(prior - 6, prior + 4)).x))


def familiarities(photos: Photos, held: HeldOut) -> Float[np.ndarray, " photo"]:
    """Returns the held-out familiarity of each distinct photo that can be held out, in ascending order.

    If the learner has no measure of its own, this is the cosine with the nearest class mean, where the photo
    and its copies are left out of their own class. The softmax would not do: it only compares the classes,
    and can be confident about a photo that is far from all of them.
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
    """Returns the false rejection rate that the threshold `auto` or `auto:10%` aims at."""
    return REFUSALS if threshold == "auto" else float(threshold.removeprefix("auto:").removesuffix("%")) / 100


def least_photos(rate: float) -> int:
    """Returns the number of held-out photos that a threshold with this false rejection rate needs."""
    return math.ceil(round(1 / rate, 6)) - 1


def least_familiarity(held_out: Float[np.ndarray, " photo"], rate: float, way: int) -> float:
    """Returns the familiarity below which a query is rejected.

    This is the conformal quantile of the sorted held-out familiarities: on average, at most `rate` of new
    photos of the known classes fall below it.
    """
    rank = min(int(round(rate * (len(held_out) + 1), 6)), len(held_out))
    if not rank:
        other = "add another class" if way == 1 else "give a number between 0 and 1"
        enough = math.ceil(100 / (len(held_out) + 1))
        higher = f", allow more wrong refusals, as with auto:{enough}%," if len(held_out) else ""
        raise UserError(
            f"An automatic threshold at {100 * rate:g}% needs {least_photos(rate)} different photos in "
            f"classes of two or more, and there are {len(held_out)}. Add photos{higher} or {other}."
        )
    return float(held_out[rank - 1])


def _mean_margin(fitted: Fitted, photos: Photos) -> float:
    """Returns the mean margin of a support photo's own class over the average other class.

    The margin gives the prior a unit that suits scores of any scale.
    """
    rows, way = _evenly_spaced(len(photos)), len(photos.classes)
    relative = _relative_to_true_class(fitted(photos.rows[rows]).scores, photos.labels[rows])
    return -relative.mean() * way / (way - 1)


def _ranks(photos: Photos) -> tuple[Int[np.ndarray, " photo"], Int[np.ndarray, " photo"]]:
    """Returns each photo's index among the distinct photos of its class, and the number of those.

    Exact copies share an index. They are adjacent, because `Photos` is sorted by class and digest.
    """
    first = np.diff(photos.labels, prepend=-1) > 0
    new = first | (photos.digests != np.roll(photos.digests, 1))
    count = np.cumsum(new)
    return count - count[first][photos.labels], np.bincount(photos.labels[new])[photos.labels]


def _relative_to_true_class(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return scores.astype(np.float64) - np.take_along_axis(scores, labels[:, None], 1)


def _evenly_spaced(count: int) -> Int[np.ndarray, " row"]:
    """Returns at most `SAMPLE` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, SAMPLE)).astype(int)
