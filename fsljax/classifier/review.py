"""Finds problems in the support: confused classes, duplicates, and photos that look mislabelled."""

import io
from collections import Counter

import numpy as np
from PIL import Image

from fsljax.classifier.findings import Review
from fsljax.classifier.fit import Fit
from fsljax.classifier.photos import Photos

# A photo looks mislabelled if its held-out probabilities pass both of these limits.
_OWN_CLASS_BELOW = 0.01
_OTHER_CLASS_ABOVE = 0.5
# A class needs more photos if it falls below either of these.
_ENOUGH_PHOTOS = 5
_GOOD_ACCURACY = 0.8
_COPY_TOLERANCE = 0.15  # How far the pixels of copies may differ, as a share of their contrast.


def review(fit: Fit) -> Review:
    """Cross-validates the support, and returns the findings."""
    photos, held = fit.photos, fit.held_out
    classes = photos.classes
    labels = photos.labels[held.rows]
    answers = held.scores.argmax(1)
    right = np.bincount(labels[labels == answers], minlength=len(classes)).tolist()
    count = np.bincount(labels, minlength=len(classes)).tolist()
    mistakes = Counter((classes[a], classes[b]) for a, b in zip(labels, answers, strict=True) if a != b)
    cheaper = fit.learner.stand_in()
    return Review(
        tested={name: (right[label], count[label]) for label, name in enumerate(classes)},
        confused=[(*pair, times) for pair, times in mistakes.most_common()],
        suspects=suspects(fit),
        duplicates=_duplicates(photos),
        mistaken=[(int(held.rows[i]), classes[answers[i]]) for i in np.flatnonzero(labels != answers)],
        wanting=_needing_photos(photos, right, count),
        stand_in=cheaper.name if cheaper else None,
    )


def suspects(fit: Fit) -> list[tuple[int, str, float]]:
    """Returns the index, predicted class and probability of each likely mislabelled photo, surest first.

    The prediction must be confident, because a hard task also misclassifies many correctly labelled photos.
    """
    photos, held = fit.photos, fit.held_out
    labels = photos.labels[held.rows]
    found = []
    for i in np.flatnonzero(labels != held.scores.argmax(1)):
        scores = fit.probabilities(held.scores[i])
        if scores[labels[i]] < _OWN_CLASS_BELOW and scores.max() > _OTHER_CLASS_ABOVE:
            found.append((int(held.rows[i]), photos.classes[scores.argmax()], float(scores.max())))
    return sorted(found, key=lambda suspect: -suspect[2])


def _needing_photos(photos: Photos, right: list[int], count: list[int]) -> list[str]:
    """Returns the classes with few distinct photos or a low held-out accuracy, the weakest first."""
    different = Counter(label for label, _ in set(zip(photos.labels.tolist(), photos.digests, strict=True)))
    accuracy = np.divide(right, np.maximum(count, 1))
    wanting = [c for c in range(len(count)) if different[c] < _ENOUGH_PHOTOS or accuracy[c] < _GOOD_ACCURACY]
    return [photos.classes[c] for c in sorted(wanting, key=lambda c: (accuracy[c], different[c]))]


def _duplicates(photos: Photos) -> list[tuple[int, int]]:
    """Returns the pairs of photos that are copies, including resized and recompressed ones.

    Each photo's nearest neighbour in feature space is a candidate, and their thumbnails decide.
    """
    pairs = set()
    for start in range(0, len(photos), 256):
        cosines = photos.units[start : start + 256] @ photos.units.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        pairs |= {(min(a, b), max(a, b)) for a, b in enumerate(cosines.argmax(1).tolist(), start) if a != b}
    return sorted((a, b) for a, b in pairs if same_picture(photos.thumbnails[a], photos.thumbnails[b]))


def same_picture(first: bytes, second: bytes) -> bool:
    """Returns whether two JPEG thumbnails have nearly the same pixels."""
    a, b = (np.asarray(Image.open(io.BytesIO(file)).resize((16, 16)), float) for file in (first, second))
    return bool(np.linalg.norm(a - b) <= _COPY_TOLERANCE * np.linalg.norm(a - a.mean((0, 1))))
