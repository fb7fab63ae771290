"""Keeps a classifier's answers for a pile up to date while the labels change.

There are two speeds. `guesses` fits the learner once and scores a few photos, with the latest calibration.
`whole_pile` calibrates again and scores every unlabelled photo. Both find the same best class.
"""

import copy
import dataclasses
import functools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from fsljax.classifier import suggestions
from fsljax.classifier.calibration import HeldOut
from fsljax.classifier.classifier import Classifier
from fsljax.classifier.cross_validation import LabelledRows
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.labelling.label_book import PhotoLabels
from fsljax.classifier.photos import Photos
from fsljax.core.errors import UserError
from fsljax.data.labels.own_tables import NO_CLASS
from fsljax.learners.driver import FittedLearner, steady_shapes
from fsljax.methods.sphere import unit

logger = logging.getLogger(__name__)

_BLOCK = 512  # The number of photos whose features are copied and scored at once.
# A photo is guessed to have no class if its nearest labelled photo has none, and if it is also less familiar
# than all but this share of the photos that have one.
_UNFAMILIAR = 0.1


class Guesses(NamedTuple):
    """The classifier's answers for some photos."""

    photos: Int[np.ndarray, " photo"]
    best: Shaped[np.ndarray, " photo"]  # A class or NO_CLASS. It is "" until two classes have photos.
    classes: list[str]
    probabilities: Float[np.ndarray, "photo way"]
    familiarity: Float[np.ndarray, " photo"]

    @property
    def scores(self) -> Float[np.ndarray, " photo"]:
        return self.probabilities.max(1, initial=0)


class WholePile(NamedTuple):
    """A calibrated fit to one state of the labels, with its answers for all unlabelled photos."""

    labels: PhotoLabels
    fitted: FittedClassifier | None
    guesses: Guesses


class LiveClassifier:
    """Answers for `photos` from any labels of them. Several threads may use it."""

    def __init__(self, classifier: Classifier, photos: Photos, blank: Bool[np.ndarray, " photo"]) -> None:
        self._classifier, self._photos, self._blank = _quick_to_fit(classifier), photos, blank
        self.named_classes = _named_classes(classifier)
        self._units = unit(np.asarray(photos.rows.features))
        self._quick: tuple[PhotoLabels | None, FittedClassifier | None] = None, None
        self._quick_lock, self._pile_lock = threading.Lock(), threading.Lock()
        self.latest: WholePile | None = None

    def support(self, labels: PhotoLabels) -> Photos:
        """Returns the photos that have a class, as a classifier holds them."""
        labelled = dataclasses.replace(self._photos, class_names=labels.tolist())
        return labelled.take(np.flatnonzero(has_class(labels)))

    def guesses(self, labels: PhotoLabels, photos: Int[np.ndarray, " photo"]) -> Guesses:
        with self._quick_lock:
            if self._quick[0] is not labels:
                self._quick = labels, self._refit(labels)
            _, fitted = self._quick
        return self._score(fitted, labels, photos)

    def whole_pile(self, labels: PhotoLabels) -> WholePile:
        with self._pile_lock:
            if self.latest is None or self.latest.labels is not labels:
                fitted = self._fit(labels)
                self.latest = WholePile(
                    labels, fitted, self._score(fitted, labels, np.flatnonzero(labels == ""))
                )
                self._quick = labels, fitted
            return self.latest

    def suggest(
        self, labels: PhotoLabels, size: int, count: int, skipped: Int[np.ndarray, " photo"]
    ) -> list[int]:
        """Returns the photos to label next. The pile is the first `size` photos."""
        with ThreadPoolExecutor(1) as pool:  # The first time, sketching takes about as long as scoring.
            sketching = pool.submit(lambda: self._sketches)
            whole = self.whole_pile(labels)
        guesses, sketches, digests = whole.guesses, sketching.result(), self._photos.digests
        eligible = np.zeros(size, bool)
        eligible[np.unique(digests[:size], return_index=True)[1]] = True  # One of each set of equal files.
        eligible &= ~self._blank[:size] & ~np.isin(digests[:size], digests[labels != ""])
        eligible[skipped[skipped < size]] = False
        eligible[guesses.photos[guesses.best == NO_CLASS]] = False  # The user has dealt with their like.
        if not eligible.any():
            return []

        def for_pile(values: np.ndarray) -> np.ndarray:
            spread = np.zeros(size, values.dtype)
            spread[guesses.photos] = values
            return spread

        doubt = for_pile(suggestions.doubts(guesses.probabilities))
        if whole.fitted is None or not whole.fitted.photos:
            choice = suggestions.choose(
                sketches[:size], count, labelled=sketches[labels != ""], doubt=doubt, eligible=eligible
            )
        else:
            assessment = suggestions.Assessment(
                guess=for_pile(guesses.probabilities.argmax(1)),
                score=for_pile(guesses.scores),
                doubt=doubt,
                # The support's familiarity says nothing of the classes that have no photo.
                familiarity=np.full(size, np.inf) if whole.fitted.by_name else for_pile(guesses.familiarity),
            )
            with steady_shapes():
                choice = suggestions.choose_for(
                    whole.fitted.calibrated, sketches[:size], assessment, count, eligible
                )
        return [*choice.known.tolist(), *choice.unknown.tolist()]

    @functools.cached_property
    def _sketches(self) -> suggestions.Sketches:
        return suggestions.sketch(self._photos.rows)

    def nearest(self, labels: PhotoLabels, photo: int, count: int) -> Int[np.ndarray, " photo"]:
        """Returns the other labelled photos that have the largest cosines with this one."""
        others = np.setdiff1d(np.flatnonzero(labels != ""), [photo])
        return others[np.argsort(-(self._units[others] @ self._units[photo]), kind="stable")[:count]]

    def _fit(self, labels: PhotoLabels) -> FittedClassifier | None:
        if len({*labels[has_class(labels)], *self.named_classes}) < 2:
            return None
        with steady_shapes():
            return self._classifier.with_photos(self.support(labels)).fitted

    def _refit(self, labels: PhotoLabels) -> FittedClassifier | None:
        """Fits only the learner again, unless the classes have changed or some have no photo."""
        _, earlier = self._quick
        if (
            earlier is None
            or earlier.by_name
            or set(earlier.photos.classes) != set(labels[has_class(labels)])
        ):
            return self._fit(labels)
        photos = self.support(labels)
        with steady_shapes():
            learner = FittedLearner.fit(earlier.calibrated.fitted.learner, photos.rows, photos.labels)
        support = LabelledRows(photos.rows, photos.labels, photos.groups)
        calibrated = dataclasses.replace(earlier.calibrated, support=support, fitted=learner)
        return dataclasses.replace(earlier, photos=photos, calibrated=calibrated)

    def _score(
        self, fitted: FittedClassifier | None, labels: PhotoLabels, photos: Int[np.ndarray, " photo"]
    ) -> Guesses:
        best = np.full(len(photos), "", object)
        if fitted is None or not len(photos):
            return Guesses(photos, best, [], np.zeros((len(photos), 0)), np.zeros(len(photos)))
        calibrated, classes = fitted.calibrated, fitted.classes
        probabilities, familiarity = np.zeros((len(photos), len(classes))), np.zeros(len(photos))
        no_class = self._blank[photos]
        for start in range(0, len(photos), _BLOCK):
            block = slice(start, start + _BLOCK)
            rows = self._photos.rows[photos[block]]
            with steady_shapes():
                answers = calibrated.fitted(rows)
                # The classes that have only a name are not the learner's.
                probabilities[block] = (
                    fitted.probabilities(rows) if fitted.by_name else calibrated.probabilities(answers.scores)
                )
            familiarity[block] = calibrated.familiarity(rows, answers)
            no_class[block] |= self._nearest_has_no_class(labels, photos[block]) & _is_low(
                familiarity[block], calibrated.sample
            )
        best[:] = np.array(classes, object)[probabilities.argmax(1)]
        best[no_class] = NO_CLASS
        return Guesses(photos, best, classes, probabilities, familiarity)

    def _nearest_has_no_class(
        self, labels: PhotoLabels, photos: Int[np.ndarray, " photo"]
    ) -> Bool[np.ndarray, " photo"]:
        if not (labels == NO_CLASS).any():
            return np.zeros(len(photos), bool)
        labelled = np.flatnonzero(labels != "")
        return labels[labelled[(self._units[photos] @ self._units[labelled].T).argmax(1)]] == NO_CLASS


def _quick_to_fit(classifier: Classifier) -> Classifier:
    """Returns a copy without the threshold and the unlabelled photos, which would slow every label down."""
    quick = copy.copy(classifier)
    quick.threshold = None
    if quick.fitted and quick.fitted.pile:
        logger.info(
            "Only the classifier that you save learns from its unlabelled photos, since that is slow."
        )
        quick.add(unlabelled=[])
    return quick


def _named_classes(classifier: Classifier) -> list[str]:
    """Returns the classes that a classifier can guess before any label, from its own photos or names."""
    try:
        return classifier.classes
    except UserError:  # It has neither photos nor names.
        return []


def _is_low(familiarity: Float[np.ndarray, " photo"], held: HeldOut | None) -> Bool[np.ndarray, " photo"]:
    """Marks the photos that are less familiar than most held-out ones, or all if none could be held out."""
    if held is None or not len(held.photos):
        return np.ones(len(familiarity), bool)
    return familiarity < np.quantile(held.familiarity, _UNFAMILIAR)


def has_class(labels: PhotoLabels) -> Bool[np.ndarray, " photo"]:
    return (labels != "") & (labels != NO_CLASS)
