"""Chooses which photos of a pile to label next, from features that are already embedded.

`sketch` reduces each photo's features to a short vector, once. `choose` then takes tens of milliseconds, so
it can run again after every new label.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from fsljax.classifier import thresholds
from fsljax.classifier.calibration import CalibratedLearner
from fsljax.learners import Rows
from fsljax.learners.driver import Answers
from fsljax.methods.coverage import cover
from fsljax.methods.sphere import unit

# A sketch has two halves of this width: the earlier layers of the backbone, and its output feature.
_WIDTH = 384
Sketches = Float[np.ndarray, "photo 2 width"]

_UNKNOWN_SHARE = 0.2  # Photos of no known class get at most this share of the places, while others are left.
_FAR = 1.25  # How much further from the classes a photo must be than they usually are from each other.
_BLOCK = 1024  # This many photos are compared with the class means at a time.


class Choice(NamedTuple):
    """The photos to label next, as indices into the pile. Each list has the most useful photo first."""

    known: Int[np.ndarray, " known"]
    unknown: Int[np.ndarray, " unknown"]  # These look like no known class.


class Assessment(NamedTuple):
    """What a classifier makes of each photo of a pile."""

    guess: Int[np.ndarray, " photo"]  # The most probable class.
    score: Float[np.ndarray, " photo"]  # The probability of that class.
    doubt: Float[np.ndarray, " photo"]
    familiarity: Float[np.ndarray, " photo"]


def assess(classifier: CalibratedLearner, rows: Rows, answers: Answers) -> Assessment:
    """Reduces the classifier's answers for the photos to a few numbers each."""
    probabilities = classifier.probabilities(answers.scores)
    return Assessment(
        guess=probabilities.argmax(1),
        score=probabilities.max(1),
        doubt=doubts(probabilities),
        familiarity=classifier.familiarity(rows, answers),
    )


def choose_for(
    classifier: CalibratedLearner,
    pile: Sketches,
    assessment: Assessment,
    count: int,
    eligible: Bool[np.ndarray, " photo"] | None = None,
) -> Choice:
    """Calls `choose` with a classifier's support, its doubts, and the photos that are of none of its classes.

    Those are the photos that `far_from_classes` marks, and those that the threshold `auto` would refuse if
    the support is large enough to set it.
    """
    support = sketch(classifier.support.rows)
    unknown = far_from_classes(pile, support, classifier.support.labels)
    if classifier.support.testable >= thresholds.photos_needed(thresholds.DEFAULT_RATE):
        unknown |= assessment.familiarity < classifier.rejection_threshold(thresholds.DEFAULT_RATE)
    # A class that has only a name is far from the support too, and yet it is known.
    unknown &= assessment.guess < classifier.support.way
    return choose(pile, count, labelled=support, doubt=assessment.doubt, unknown=unknown, eligible=eligible)


def sketch(rows: Rows) -> Sketches:
    """Returns short vectors that keep the distances between the photos' features, whatever the labels."""
    sketches = np.zeros((len(rows), 2, _WIDTH), np.float32)
    for position, layer in enumerate(rows.intermediate):
        sketches[:, 0] += _folded(unit(np.asarray(layer)), seed=position + 1)
    sketches[:, 1] = _folded(unit(np.asarray(rows.features)), seed=0)
    return sketches


def doubts(probabilities: Float[np.ndarray, "photo way"]) -> Float[np.ndarray, " photo"]:
    """Returns 1 minus the lead of each photo's best class over its second. With one class, all have 1."""
    if probabilities.shape[1] < 2:
        return np.ones(len(probabilities))
    second, best = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return 1 - (best - second)


def far_from_classes(
    pile: Sketches, support: Sketches, labels: Int[np.ndarray, " row"]
) -> Bool[np.ndarray, " photo"]:
    """Marks the photos that are further from every class than the classes are from each other.

    Unlike a threshold on the familiarity, this needs only one photo in each class. It finds photos of another
    kind of subject, but not those of a similar class. The labels must skip no class.
    """
    way = int(labels.max(initial=0)) + 1
    if way < 2:
        return np.zeros(len(pile), bool)
    means = np.zeros((way, _WIDTH), np.float32)
    np.add.at(means, labels, support[:, 1])
    means = unit(means)
    to_other_classes = []
    for start in range(0, len(support), _BLOCK):
        cosines = support[start : start + _BLOCK, 1] @ means.T
        cosines[np.arange(len(cosines)), labels[start : start + _BLOCK]] = -np.inf
        to_other_classes.append(1 - cosines.max(1))
    between = np.concatenate(to_other_classes)
    limit = max(_FAR * np.median(between), np.quantile(between, 0.95))
    blocks = np.split(pile[:, 1], range(_BLOCK, len(pile), _BLOCK))
    return np.concatenate([1 - (block @ means.T).max(1) for block in blocks]) > limit


def choose(
    pile: Sketches,
    count: int,
    *,
    labelled: Sketches | None = None,
    doubt: Float[np.ndarray, " photo"] | None = None,
    unknown: Bool[np.ndarray, " photo"] | None = None,
    eligible: Bool[np.ndarray, " photo"] | None = None,
) -> Choice:
    """Returns up to `count` photos that represent the parts of the pile that are doubtful and unlabelled.

    `labelled` holds every photo that the user has dealt with, including any that were put in no class. The
    photos that `unknown` marks are chosen separately, so that they cannot crowd out the others. Only those
    that `eligible` marks are considered, which should exclude the labelled photos and their copies.
    """
    if not len(pile):
        return Choice(known=np.empty(0, int), unknown=np.empty(0, int))
    labelled = pile[:0] if labelled is None else labelled
    doubt = np.ones(len(pile)) if doubt is None else doubt
    unknown = np.zeros(len(pile), bool) if unknown is None else unknown
    eligible = np.ones(len(pile), bool) if eligible is None else eligible
    usual, unusual = np.flatnonzero(eligible & ~unknown), np.flatnonzero(eligible & unknown)

    # As in `adapt` at one shot, the earlier layers count for more if the output feature finds all photos
    # alike. The squared length of the mean of unit vectors is their mean cosine.
    mean_cosine = np.square(pile[:, 1].mean(0)).sum()
    scales = np.array([[mean_cosine / np.sqrt(2)], [1]], np.float32)
    x, done = ((sketches * scales).reshape(-1, 2 * _WIDTH) for sketches in (pile, labelled))

    # The unknown photos get their share of the pile, within a limit, and any places that the others leave.
    share = min(len(unusual) / max(eligible.sum(), 1), _UNKNOWN_SHARE)
    places = min(int(np.ceil(share * count)), count // 2)
    known = cover(x, doubt, done, count - places, among=usual)
    return Choice(known=known, unknown=cover(x, np.ones(len(x)), done, count - len(known), among=unusual))


def _folded(x: Float[np.ndarray, "photo dim"], seed: int) -> Float[np.ndarray, "photo width"]:
    """Adds the components into `_WIDTH` sums with random signs, which keeps distances on average.

    This is a count sketch. It is exact for a vector that is no wider than the result.
    """
    signed = np.pad(x * _signs(x.shape[1], seed), ((0, 0), (0, -x.shape[1] % _WIDTH)))
    return signed.reshape(len(x), signed.shape[1] // _WIDTH, _WIDTH).sum(1)


@functools.cache
def _signs(dim: int, seed: int) -> Float[np.ndarray, " dim"]:
    return np.random.default_rng(seed).choice(np.array([-1, 1], np.float32), dim)
