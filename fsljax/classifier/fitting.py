"""Fits a method to embedded photos, together with any class names and unlabelled photos."""

import dataclasses
import logging

import numpy as np

from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.names import ClassNames
from fsljax.classifier.photos import Photos
from fsljax.classifier.pile import Pile
from fsljax.classifier.quality import joint_learner
from fsljax.classifier.stored import Contents
from fsljax.classifier.thresholds import Threshold
from fsljax.core.text import abbreviate
from fsljax.features.method import Method
from fsljax.learners import Learner

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fitter:
    """All that a fit depends on, apart from the photos."""

    method: Method
    paired: bool  # Whether the features come from a pair of backbones.
    names: ClassNames | None
    threshold: Threshold

    def fit(self, photos: Photos, pile: Pile | None = None) -> FittedClassifier:
        """Fits and calibrates the method. If there are no photos, the result goes by the names alone."""
        if self.names and not photos:
            classes = self.names.without_photos([])
            return FittedClassifier.from_names(classes, self.names.embed(classes))
        fitted = self._with_named(FittedClassifier.fit(self._learner(photos), photos, self.threshold, pile))
        _warn_of_overruled_classes(fitted)
        return fitted

    def restore(self, contents: Contents) -> FittedClassifier:
        """Returns what `fit` would, from the results that a file has stored."""
        if not contents.photos:
            return self.fit(contents.photos)
        restored = FittedClassifier.restore(
            self._learner(contents.photos),
            contents.photos,
            state=contents.state,
            inverse_temperature=contents.inverse_temperature,
            sample=contents.sample,
            rejection_thresholds=contents.rejection_thresholds,
            pile=contents.pile,
        )
        return self._with_named(restored)

    def _learner(self, photos: Photos) -> Learner:
        names = self.names
        # All names are embedded together, so that the text encoder is loaded only once.
        texts = names.embed(names.all_classes(photos.classes))[: len(photos.classes)] if names else None
        return joint_learner(self.method, self.paired, texts)

    def _with_named(self, fitted: FittedClassifier) -> FittedClassifier:
        """Adds the classes that have a name but no photo, if there are any."""
        names = self.names
        if names is None or not (by_name := names.without_photos(fitted.classes)):
            return fitted
        logger.info("These classes have no photos, and are known by name alone: %s.", abbreviate(by_name))
        return fitted.with_named(by_name, names.embed(names.all_classes(fitted.classes)))


def _warn_of_overruled_classes(fitted: FittedClassifier) -> None:
    """Warns if a class without photos takes most of another's own photos, as a misspelt name does."""
    if fitted.beside_photos is None:
        return
    photos, classes = fitted.photos, fitted.classes
    taken = []
    for label, name in enumerate(photos.classes):
        rows = photos.rows[np.flatnonzero(photos.labels == label)]
        certain = np.eye(1, len(photos.classes), label)  # Even a learner that is sure can be overruled.
        answers = fitted.beside_photos.added_to(certain, rows).argmax(1)
        if (answer := np.bincount(answers).argmax()) != label:
            taken.append(f"{classes[answer]} for {name}")
    if taken:
        logger.warning(
            "A class without photos is the answer for most photos of another: %s. If the two are one class, "
            "spell it as its folder is spelt. Otherwise give it photos.",
            abbreviate(taken),
        )
