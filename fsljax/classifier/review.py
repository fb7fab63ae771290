"""Finds problems in the support: confused classes, duplicates, and photos that look mislabelled."""

from collections import Counter

import numpy as np
from jaxtyping import Int

from fsljax.classifier.calibration import HeldOut
from fsljax.classifier.findings import Review
from fsljax.classifier.fitted import FittedClassifier
from fsljax.core.errors import UserError

# A photo looks mislabelled if its held-out probabilities pass both of these limits.
_OWN_CLASS_BELOW = 0.01
_OTHER_CLASS_ABOVE = 0.5
# A class needs more photos if it falls below either of these.
_ENOUGH_PHOTOS = 5
_GOOD_ACCURACY = 0.8


def review(classifier: FittedClassifier) -> Review:
    """Cross-validates the support, and returns the findings."""
    if not classifier.photos:
        raise UserError("This classifier has no support photos to review. Give some with --support.")
    calibrated, classes = classifier.calibrated, classifier.photos.classes
    held = calibrated.held_out
    labels = calibrated.support.labels[held.photos]
    wrong = labels != held.predicted
    right = np.bincount(labels[~wrong], minlength=len(classes)).tolist()
    count = np.bincount(labels, minlength=len(classes)).tolist()
    mistakes = Counter(
        (classes[a], classes[b]) for a, b in zip(labels[wrong], held.predicted[wrong], strict=True)
    )
    pictures = calibrated.support.pictures.tolist()
    learner = calibrated.fitted.learner
    cheaper = learner.stand_in()
    return Review(
        tested={name: (right[label], count[label]) for label, name in enumerate(classes)},
        confused=[(*pair, times) for pair, times in mistakes.most_common()],
        suspects=[(photo, classes[label], probability) for photo, label, probability in suspects(held)],
        duplicates=sorted((first, photo) for photo, first in enumerate(pictures) if first != photo),
        mistaken=[(int(held.photos[i]), classes[held.predicted[i]]) for i in np.flatnonzero(wrong)],
        wanting=[classes[label] for label in _needing_photos(calibrated.support.distinct, right, count)],
        stand_in=cheaper.name if cheaper and cheaper.name != learner.name else None,
    )


def suspects(held: HeldOut) -> list[tuple[int, int, float]]:
    """Returns the index, predicted class and probability of each likely mislabelled photo, surest first.

    The prediction must be confident, because a hard task also misclassifies many correctly labelled photos.
    """
    doubtful = (held.own_probability < _OWN_CLASS_BELOW) & (held.confidence > _OTHER_CLASS_ABOVE)
    surest_first = sorted(np.flatnonzero(doubtful), key=lambda i: -held.confidence[i])
    return [(int(held.photos[i]), int(held.predicted[i]), float(held.confidence[i])) for i in surest_first]


def _needing_photos(distinct: Int[np.ndarray, " way"], right: list[int], count: list[int]) -> list[int]:
    """Returns the classes with few distinct pictures or a low held-out accuracy, the weakest first."""
    accuracy = np.divide(right, np.maximum(count, 1))
    wanting = np.flatnonzero((distinct < _ENOUGH_PHOTOS) | (accuracy < _GOOD_ACCURACY)).tolist()
    return sorted(wanting, key=lambda label: (accuracy[label], distinct[label]))
