"""Applies a threshold inside an exported graph, and counts what other thresholds would reject."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from fsljax.classifier.findings import Prediction
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.thresholds import false_reject_rate, photos_needed
from fsljax.learners import Rows
from fsljax.methods.sphere import normalize

_RATES = "auto:1%", "auto:2%", "auto:5%", "auto:10%", "auto:20%"
_SCORES = 0.5, 0.7, 0.8, 0.9, 0.95, 0.99


class ThresholdOutcome(NamedTuple):
    """What one threshold does to labelled test photos."""

    threshold: float | str | None
    refused: int  # The photos of the classifier's own classes that are answered `unknown`.
    errors: int  # The photos of those classes that still get a wrong label.
    strangers_refused: int  # The photos of other classes that are answered `unknown`.


def traced_accepted(
    fitted: FittedClassifier, query: Rows, probabilities: Float[Array, "query way"], threshold: float | str
) -> Bool[Array, " query"]:
    """Returns which queries `FittedClassifier.predictions` would label. It can be traced by JAX."""
    if not isinstance(threshold, str):
        return probabilities.max(1) >= threshold
    calibrated = fitted.calibrated
    assert calibrated.fitted.state is not None  # A transductive learner is never traced.
    familiarity = calibrated.fitted.learner.familiarity(calibrated.fitted.state[0], query)
    if familiarity is None:
        familiarity = (normalize(query.features) @ calibrated.support.class_directions.T).max(1)
    return familiarity >= calibrated.rejection_threshold(false_reject_rate(threshold))


def threshold_outcomes(
    fitted: FittedClassifier, answers: Sequence[Prediction], truths: Sequence[str], threshold: float | str
) -> list[ThresholdOutcome]:
    """Returns the outcome of no threshold, of the one that `answers` were made with, and of common others.

    Automatic thresholds are tried only if `threshold` is one, since they cost a cross-validation.
    """
    classes = set(fitted.classes)
    ours = np.array([truth in classes for truth in truths])
    guesses = [answer.ranking[0][0] if answer.ranking else None for answer in answers]
    wrong = np.array([guess != truth for guess, truth in zip(guesses, truths, strict=True)])
    has_guess = np.array([guess is not None for guess in guesses])  # A blank image is always refused.
    scores = np.array([answer.score for answer in answers])
    familiarity = np.array([answer.familiarity for answer in answers], float)

    def outcome(tried: float | str | None) -> ThresholdOutcome:
        if isinstance(tried, str):
            accepted = familiarity >= fitted.calibrated.rejection_threshold(false_reject_rate(tried))
        else:
            accepted = has_guess & (scores >= (tried or 0))
        return ThresholdOutcome(
            threshold=tried,
            refused=int((ours & ~accepted).sum()),
            errors=int((ours & accepted & wrong).sum()),
            strangers_refused=int((~ours & ~accepted).sum()),
        )

    return [outcome(tried) for tried in (None, *_worth_trying(fitted, threshold))]


def _worth_trying(fitted: FittedClassifier, threshold: float | str) -> Sequence[float | str]:
    """Returns `threshold`, and the common thresholds that the support is large enough for."""
    if not isinstance(threshold, str):
        return sorted({*_SCORES, threshold})
    by_rate = {false_reject_rate(each): each for each in _RATES}
    testable = fitted.calibrated.support.testable
    possible = {rate: each for rate, each in by_rate.items() if photos_needed(rate) <= testable}
    possible[false_reject_rate(threshold)] = threshold
    return [*(possible[rate] for rate in sorted(possible)), *(_SCORES if len(fitted.classes) > 1 else ())]
