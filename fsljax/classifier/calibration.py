"""Fits a learner to features, and calibrates its probabilities and its rejection threshold.

`calibrate` is the entry point. It needs no images, so experiments can call it on stored features.

A photo's familiarity is an in-distribution score: it is low for a photo that is far from every class. The
softmax cannot serve as one, because it only compares the classes with each other.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from fsljax.classifier import thresholds
from fsljax.classifier.cross_validation import (
    LabelledRows,
    ScoredBlock,
    cross_validate,
    evenly_spaced,
    folds_of,
)
from fsljax.classifier.scenes import scenes
from fsljax.learners import Learner, Rows
from fsljax.learners.driver import Answers, FittedLearner
from fsljax.methods.sphere import unit

logger = logging.getLogger(__name__)

# Calibration holds out at most this many photos. They are plenty for a temperature and a quantile, and
# scoring every photo against every class would have quadratic cost.
SAMPLE = 2048
_TAIL = 20  # For a low quantile, the sample grows until this many of its photos lie below it.
# The prior expects a support photo's own logit to exceed the mean of the others by this much.
_PRIOR_MARGIN = 14.0
_PRIOR_SPREAD = 0.5  # The prior's standard deviation, for the logarithm of the inverse temperature.


class HeldOut(NamedTuple):
    """What cross-validation found for each photo that it held out, in the order of the support."""

    photos: Int[np.ndarray, " held"]  # The photos' indices in the support.
    predicted: Int[np.ndarray, " held"]  # The class with the highest probability.
    confidence: Float[np.ndarray, " held"]  # The probability of that class.
    own_probability: Float[np.ndarray, " held"]  # The probability of the photo's label.
    familiarity: Float[np.ndarray, " held"]


@dataclasses.dataclass(frozen=True, eq=False)
class CalibratedLearner:
    """A fitted learner, with what cross-validation has shown about its scores."""

    support: LabelledRows
    fitted: FittedLearner
    inverse_temperature: float  # Multiplies the scores before the softmax.
    sample: HeldOut | None  # The photos that calibration held out. None if a saved classifier has no record.
    # Remembers the results of `rejection_threshold`, which a saved classifier keeps.
    rejection_thresholds: dict[float, float] = dataclasses.field(default_factory=dict)

    def probabilities(self, scores: Float[np.ndarray, "*query way"]) -> Float[np.ndarray, "*query way"]:
        """Returns the calibrated softmax of the learner's scores."""
        return _softmax(scores, self.inverse_temperature)

    def familiarity(self, query: Rows, answers: Answers) -> Float[np.ndarray, " query"]:
        """Returns the learner's own familiarity, or else the cosine with the nearest class mean."""
        if answers.familiarity is not None:
            return answers.familiarity
        return (unit(np.asarray(query.features)) @ self.support.class_directions.T).max(1)

    def can_reject(self, false_reject_rate: float) -> bool:
        """Returns whether the support has enough photos for `rejection_threshold` at this rate."""
        return self.support.with_clips_split().testable >= thresholds.photos_needed(false_reject_rate)

    def rejection_threshold(self, false_reject_rate: float) -> float:
        """Returns the familiarity below which this share of genuine photos is expected to lie.

        The first call for a rate cross-validates the support, and raises UserError if that is too small.
        """
        if false_reject_rate not in self.rejection_thresholds:
            self.rejection_thresholds[false_reject_rate] = self._held_out_quantile(false_reject_rate)
        return self.rejection_thresholds[false_reject_rate]

    def _held_out_quantile(self, rate: float) -> float:
        """Returns a quantile of the familiarity of the support's pictures, each held out with its scene."""
        support = self.support
        splits_clips = support.testable < thresholds.photos_needed(rate) and self.can_reject(rate)
        if splits_clips:
            support = support.with_clips_split()
            logger.warning(
                "All photos of some classes are nearly the same picture, as from one clip or a fixed camera. "
                "The automatic threshold will refuse photos that look different. If it should not, add some."
            )
        thresholds.check_enough_photos(support.testable, rate, support.way)
        at_most = None if self.sample is None else max(SAMPLE, round(_TAIL / rate))
        if (key := (splits_clips, at_most)) not in self._familiarities:
            # Copies would make the quantile seem to rest on more evidence than it has.
            distinct = support.is_original
            if self.sample is not None:  # An older file keeps its threshold, which ignored scenes.
                support = dataclasses.replace(support, groups=scenes(support))
            blocks = cross_validate(self._validated, support, among=distinct, at_most=at_most)
            self._familiarities[key] = np.concatenate([block.familiarity for block in blocks])
        return thresholds.conformal_quantile(self._familiarities[key], rate)

    @functools.cached_property
    def _familiarities(self) -> dict[tuple[bool, int | None], Float[np.ndarray, " held"]]:
        """The cross-validations that `_held_out_quantile` has made. Most rates can share one."""
        return {}

    @property
    def _validated(self) -> Learner:
        return self.fitted.learner.stand_in() or self.fitted.learner

    @functools.cached_property
    def held_out(self) -> HeldOut:
        """The cross-validation of all photos. If the sample is only a part, it is computed on first use."""
        if self.sample is not None and len(self.sample.photos) == (folds_of(self.support) >= 0).sum():
            return self.sample
        blocks = cross_validate(self._validated, self.support)
        return _summarise(blocks, self.support, self.inverse_temperature)


def calibrate(
    learner: Learner,
    rows: Rows,
    labels: Int[np.ndarray, " photo"],
    groups: Int[np.ndarray, " photo"] | None = None,
) -> CalibratedLearner:
    """Fits `learner` to the labelled features, and calibrates it by cross-validation.

    `labels` must be in ascending order, and skip no class. Photos with the same number in `groups` are
    copies, and are held out together. A learner that has a cheaper stand-in is calibrated on that.
    """
    support = LabelledRows(rows, labels, np.arange(len(labels)) if groups is None else groups)
    validated = learner.stand_in() or learner
    # Cross-validation comes first, so that the folds' states and the final one are never in memory together.
    blocks = list(cross_validate(validated, support, at_most=SAMPLE))
    fitted = FittedLearner.fit(learner, rows, labels)
    inverse_temperature = 1.0
    if support.way > 1:
        # Scores that are logits already need no scaling.
        prior = 1.0 if learner.logits else _PRIOR_MARGIN / max(_mean_margin(fitted, support), 1e-6)
        inverse_temperature = _fit_inverse_temperature(blocks, labels, prior)
    return CalibratedLearner(
        support=support,
        fitted=fitted,
        inverse_temperature=inverse_temperature,
        sample=_summarise(blocks, support, inverse_temperature),
    )


def _fit_inverse_temperature(
    blocks: Sequence[ScoredBlock], labels: Int[np.ndarray, " photo"], prior: float
) -> float:
    """Returns the inverse temperature that turns scores into calibrated probabilities.

    This is temperature scaling (Guo et al. 2017) on the held-out scores, with a log-normal prior whose median
    is `prior`. The prior decides alone when no photo can be held out, and keeps the result finite when every
    held-out photo is classified correctly.
    """
    centre = np.log(prior)
    below_best = [block.scores - block.scores.max(1, keepdims=True) for block in blocks]
    own_below_best = sum(
        np.take_along_axis(scores, labels[block.photos, None], 1).sum(dtype=np.float64)
        for scores, block in zip(below_best, blocks, strict=True)
    )

    def loss(log_scale: float) -> float:
        scale = np.exp(log_scale)  # A float64, which makes its products with the scores float64 too.
        normalisers = sum(np.log(np.exp(scale * scores).sum(1)).sum() for scores in below_best)
        cross_entropy = normalisers - scale * own_below_best
        return cross_entropy + ((log_scale - centre) / _PRIOR_SPREAD) ** 2 / 2

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(centre - 6, centre + 4)).x))


def _mean_margin(fitted: FittedLearner, support: LabelledRows) -> float:
    """Returns the mean margin of a support photo's own class over the average other class.

    The margin gives the prior a unit that suits scores of any scale.
    """
    photos = evenly_spaced(np.arange(len(support)), SAMPLE)
    scores = fitted(support.rows[photos]).scores
    own = np.take_along_axis(scores, support.labels[photos, None], 1)
    return float(own.mean(dtype=np.float64) - scores.mean(dtype=np.float64)) * support.way / (support.way - 1)


def _summarise(blocks: Iterable[ScoredBlock], support: LabelledRows, inverse_temperature: float) -> HeldOut:
    """Reduces each held-out photo's scores to a few numbers."""
    held = np.zeros(len(support), bool)
    predicted = np.zeros(len(support), int)
    confidence, own_probability, familiarity = np.zeros((3, len(support)))
    for block in blocks:
        photos, probabilities = block.photos, _softmax(block.scores, inverse_temperature)
        held[photos] = True
        predicted[photos] = block.scores.argmax(1)
        confidence[photos] = probabilities.max(1)
        own_probability[photos] = probabilities[np.arange(len(photos)), support.labels[photos]]
        familiarity[photos] = block.familiarity
    return HeldOut(
        photos=np.flatnonzero(held),
        predicted=predicted[held],
        confidence=confidence[held],
        own_probability=own_probability[held],
        familiarity=familiarity[held],
    )


def _softmax(scores: Float[np.ndarray, "*query way"], scale: float) -> Float[np.ndarray, "*query way"]:
    # Importing SciPy's softmax would take longer than answering a photo.
    odds = np.exp(scale * (scores.astype(np.float64) - scores.max(-1, keepdims=True)))
    return odds / odds.sum(-1, keepdims=True)
