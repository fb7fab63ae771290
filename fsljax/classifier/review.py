"""Finds problems in the support: confused classes, duplicates, and photos that look mislabelled."""

import io
from collections import Counter

import numpy as np
from jaxtyping import Int
from PIL import Image

from fsljax.classifier.calibration import HeldOut
from fsljax.classifier.findings import Review
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.photos import Photos

# A photo looks mislabelled if its held-out probabilities pass both of these limits.
_OWN_CLASS_BELOW = 0.01
_OTHER_CLASS_ABOVE = 0.5
# A class needs more photos if it falls below either of these.
_ENOUGH_PHOTOS = 5
_GOOD_ACCURACY = 0.8
_COPY_TOLERANCE = 0.15  # How far the pixels of copies may differ, as a share of their contrast.


def review(classifier: FittedClassifier) -> Review:
    """Cross-validates the support, and returns the findings."""
    calibrated, classes = classifier.calibrated, classifier.photos.classes
    held = calibrated.held_out
    labels = calibrated.support.labels[held.photos]
    wrong = labels != held.predicted
    right = np.bincount(labels[~wrong], minlength=len(classes)).tolist()
    count = np.bincount(labels, minlength=len(classes)).tolist()
    mistakes = Counter(
        (classes[a], classes[b]) for a, b in zip(labels[wrong], held.predicted[wrong], strict=True)
    )
    cheaper = calibrated.fitted.learner.stand_in()
    return Review(
        tested={name: (right[label], count[label]) for label, name in enumerate(classes)},
        confused=[(*pair, times) for pair, times in mistakes.most_common()],
        suspects=[(photo, classes[label], probability) for photo, label, probability in suspects(held)],
        duplicates=_duplicates(classifier.photos, calibrated.support.units),
        mistaken=[(int(held.photos[i]), classes[held.predicted[i]]) for i in np.flatnonzero(wrong)],
        wanting=[classes[label] for label in _needing_photos(calibrated.support.distinct, right, count)],
        stand_in=cheaper.name if cheaper else None,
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


def _duplicates(photos: Photos, units: np.ndarray) -> list[tuple[int, int]]:
    """Returns the pairs of photos that are copies, including resized and recompressed ones.

    Each photo's nearest neighbour in feature space is a candidate, and their thumbnails decide.
    """
    pairs = set()
    for start in range(0, len(photos), 256):
        cosines = units[start : start + 256] @ units.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        pairs |= {(min(a, b), max(a, b)) for a, b in enumerate(cosines.argmax(1).tolist(), start) if a != b}
    return sorted((a, b) for a, b in pairs if same_picture(photos.thumbnails[a], photos.thumbnails[b]))


def same_picture(first: bytes, second: bytes) -> bool:
    """Returns whether two JPEG thumbnails have nearly the same pixels."""
    a, b = (np.asarray(Image.open(io.BytesIO(file)).resize((16, 16)), float) for file in (first, second))
    return bool(np.linalg.norm(a - b) <= _COPY_TOLERANCE * np.linalg.norm(a - a.mean((0, 1))))
