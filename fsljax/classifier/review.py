"""What may be wrong with the support: confused classes, copies, and photos that look mislabelled."""

import io
from collections import Counter

import numpy as np
from PIL import Image

from fsljax.classifier.fit import Fit
from fsljax.classifier.photos import Photos
from fsljax.report.findings import Review

# A suspect's held-out score is below the first for its label, and above the second for another class.
_OWN, _OTHER = 0.01, 0.5
_ENOUGH, _GOOD = 5, 0.8  # The photos, and the held-out accuracy, below which a class needs more.
_COPY = 0.15  # How far the pixels of copies may differ, as a share of their contrast.


def review(fit: Fit) -> Review:
    photos, held = fit.photos, fit.held_out
    classes, labels, answers = photos.classes, photos.labels[held.rows], held.scores.argmax(1)
    right, count = (
        np.bincount(x, minlength=len(classes)).tolist() for x in (labels[labels == answers], labels)
    )
    mistakes = Counter((classes[a], classes[b]) for a, b in zip(labels, answers, strict=True) if a != b)
    return Review(
        {name: (right[label], count[label]) for label, name in enumerate(classes)},
        [(*pair, times) for pair, times in mistakes.most_common()],
        suspects(fit),
        _duplicates(photos),
        [(int(held.rows[i]), classes[answers[i]]) for i in np.flatnonzero(labels != answers)],
        _wanting(photos, right, count),
        cheaper.name if (cheaper := fit.learner.stand_in()) else None,
    )


def suspects(fit: Fit) -> list[tuple[int, str, float]]:
    """Being taken for another class is not enough: in a hard task that happens to many sound photos."""
    photos, held, found = fit.photos, fit.held_out, []
    for i in np.flatnonzero((labels := photos.labels[held.rows]) != held.scores.argmax(1)):
        scores = fit.probabilities(held.scores[i])
        if scores[labels[i]] < _OWN and scores.max() > _OTHER:
            found.append((int(held.rows[i]), photos.classes[scores.argmax()], float(scores.max())))
    return sorted(found, key=lambda suspect: -suspect[2])


def _wanting(photos: Photos, right: list[int], count: list[int]) -> list[str]:
    """The classes with few different photos, or of which many were mistaken."""
    different = Counter(label for label, _ in set(zip(photos.labels.tolist(), photos.digests, strict=True)))
    accuracy = np.divide(right, np.maximum(count, 1))
    wanting = [c for c in range(len(count)) if different[c] < _ENOUGH or accuracy[c] < _GOOD]
    return [photos.classes[c] for c in sorted(wanting, key=lambda c: (accuracy[c], different[c]))]


def _duplicates(photos: Photos) -> list[tuple[int, int]]:
    """Features propose each photo's nearest, and pixels decide, so resized and recompressed copies count."""
    pairs = set()
    for start in range(0, len(photos), 256):
        cosines = photos.units[start : start + 256] @ photos.units.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        pairs |= {(min(a, b), max(a, b)) for a, b in enumerate(cosines.argmax(1).tolist(), start) if a != b}
    return sorted((a, b) for a, b in pairs if same_picture(photos.thumbnails[a], photos.thumbnails[b]))


def same_picture(first: bytes, second: bytes) -> bool:
    """Of two thumbnails."""
    a, b = (np.asarray(Image.open(io.BytesIO(file)).resize((16, 16)), float) for file in (first, second))
    return bool(np.linalg.norm(a - b) <= _COPY * np.linalg.norm(a - a.mean((0, 1))))
