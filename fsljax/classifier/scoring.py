"""Measures a classifier on labelled test photos."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Sequence

import numpy as np

from fsljax.classifier.findings import Prediction
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.intervals import accuracy_interval
from fsljax.classifier.photos import Photos, signatures, thumbnails
from fsljax.classifier.rejection import ThresholdOutcome, threshold_outcomes
from fsljax.classifier.thresholds import Threshold
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.core.text import abbreviate
from fsljax.data.copies import CopyIndex
from fsljax.data.dataset import ImageSet

logger = logging.getLogger(__name__)

_BATCH = 256  # This many test photos at a time are searched for among the support.


@dataclasses.dataclass(frozen=True)
class Score:
    """A classifier's results on test photos.

    An answer of `unknown` counts as wrong. Photos of classes that the classifier lacks are out of
    distribution: they are left out of the accuracy and counted in `strangers`.
    """

    classes: dict[str, tuple[int, int]]  # For each class, the number of correct answers and of photos.
    confused: list[tuple[str, str | None, int]]  # A class, its wrong answer, and how often; commonest first.
    # The number of out-of-distribution photos answered `unknown`, and their total.
    strangers: tuple[int, int]
    duplicates: list[tuple[str, str]]  # A test photo, and the support photo that it copies.
    # Whether each photo that counts in the accuracy was answered correctly, in order.
    correct: list[bool] = dataclasses.field(repr=False)
    thresholds: list[ThresholdOutcome]  # What several thresholds would do. Empty if the classifier has none.

    @property
    def counts(self) -> tuple[int, int]:
        """The number of correct answers and of test photos, over the classifier's classes."""
        right, photos = map(sum, zip(*self.classes.values(), strict=True))
        return right, photos

    @property
    def accuracy(self) -> float:
        """The accuracy, in percent."""
        return 100 * self.counts[0] / self.counts[1]

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval, in percent. It covers the sampling of test photos, not of the support."""
        right, photos = self.counts
        return accuracy_interval(right, photos)

    def describe(self) -> dict[str, object]:
        """Returns the figures as `fsljax score --json` writes them."""
        low, high = self.interval
        right, photos = self.counts
        return {
            "accuracy": self.accuracy,
            "ci95": (high - low) / 2,
            "interval": [low, high],
            "right": right,
            "photos": photos,
            "duplicates": self.duplicates,
            "classes": {name: {"right": r, "photos": n} for name, (r, n) in self.classes.items()},
            "confused": [{"class": a, "taken_for": b, "photos": n} for a, b, n in self.confused],
            "strangers": dict(zip(("refused", "photos"), self.strangers, strict=True)),
            **({"thresholds": [outcome._asdict() for outcome in self.thresholds]} if self.thresholds else {}),
        }


def check_classes(test: ImageSet, classes: list[str]) -> None:
    """Warns of test classes that the classifier lacks, and raises UserError if it lacks all of them."""
    if others := sorted(set(test.classes) - set(classes)):
        if len(others) == len(test.classes):
            raise UserError(
                f"No test class ({abbreviate(others)}) is one of the classifier's "
                f"({abbreviate(classes)}). Name the folders alike."
            )
        logger.warning("Not in the accuracy, since the classifier has no such class: %s.", abbreviate(others))


def score(
    test: ImageSet, answers: Sequence[Prediction], fitted: FittedClassifier, threshold: Threshold
) -> Score:
    """Tallies the answers, and looks for copies of support photos among the test photos.

    `survey` must have read `test`, and `answers` must hold a prediction for each image, in order.
    """
    truths = [test.classes[label] for label in test.labels]
    pairs = [(truth, answer.label) for truth, answer in zip(truths, answers, strict=True)]
    tally = collections.Counter(pairs)
    duplicates = _copies_of_support(test, fitted.photos) if fitted.photos else []
    if duplicates:
        message = (
            "%d test photos are copies or near copies of support photos, which flatters the accuracy: %s."
        )
        logger.warning(message, len(duplicates), abbreviate([f"{a} = {b}" for a, b in duplicates]))
    if fitted.pile and (in_pile := np.isin(np.asarray(test.digests), fitted.pile.digests).sum()):
        logger.warning(
            "%d test photos are among the unlabelled photos. The classifier has not seen their labels, but "
            "the accuracy is that of sorting this pile. For the accuracy on new photos, score others.",
            in_pile,
        )
    sizes = dict(zip(test.classes, np.bincount(test.labels).tolist(), strict=True))
    ours = set(fitted.classes)
    others = sizes.keys() - ours
    return Score(
        classes={name: (tally[name, name], size) for name, size in sizes.items() if name in ours},
        confused=[(a, b, n) for (a, b), n in tally.most_common() if a != b and a in ours],
        strangers=(sum(tally[name, None] for name in others), sum(sizes[name] for name in others)),
        duplicates=duplicates,
        correct=[truth == answer for truth, answer in pairs if truth in ours],
        thresholds=[] if threshold is None else threshold_outcomes(fitted, answers, truths, threshold),
    )


def _copies_of_support(test: ImageSet, known: Photos) -> list[tuple[str, str]]:
    """Returns the name of each test photo that shows the same picture as a support photo, and of that one."""
    index, pictures = CopyIndex(signatures(known.thumbnails)), thumbnails(test)
    near: list[int] = []
    with progress("Looking for copies", len(test), "photos") as advance:
        while len(batch := signatures(itertools.islice(pictures, _BATCH))):
            near += index.find(batch).tolist()
            advance(len(batch))
    exact = {digest: photo for photo, digest in enumerate(known.digests.tolist())}
    originals = map(exact.get, np.asarray(test.digests).tolist(), near)
    return [
        (name, known.names[photo]) for name, photo in zip(test.names, originals, strict=True) if photo >= 0
    ]
