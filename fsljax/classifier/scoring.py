"""How a classifier does on labelled photos that it has not learnt from."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy

from fsljax.classifier.photos import Photos, thumbnails
from fsljax.classifier.review import same_picture
from fsljax.core.errors import UserError
from fsljax.data.dataset import ImageSet
from fsljax.data.sources.naming import some
from fsljax.report.findings import Prediction

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Score:
    """An answer of `unknown` counts as wrong. Photos of other classes than the classifier's count apart."""

    classes: dict[str, tuple[int, int]]  # For each class, the photos that were right, and all.
    confused: list[tuple[str, str | None, int]]  # A class, its wrong answer, and how often; commonest first.
    strangers: tuple[int, int]  # Those of other classes that were answered `unknown`, and all.
    duplicates: list[tuple[str, str]]  # A test photo, and the support photo that it copies.

    @property
    def counts(self) -> tuple[int, int]:
        right, photos = map(sum, zip(*self.classes.values(), strict=True))
        return right, photos

    @property
    def accuracy(self) -> float:
        return 100 * self.counts[0] / self.counts[1]

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95% and in percent. It covers the draw of test photos, not that of the support."""
        (right, photos), z = self.counts, float(scipy.special.ndtri(0.975))
        centre, half = right + z**2 / 2, z * (right * (photos - right) / photos + z**2 / 4) ** 0.5
        return 100 * (centre - half) / (photos + z**2), 100 * (centre + half) / (photos + z**2)

    def describe(self) -> dict[str, Any]:
        (low, high), (right, photos) = self.interval, self.counts
        return {
            **{"accuracy": self.accuracy, "ci95": (high - low) / 2, "interval": [low, high]},
            **{"right": right, "photos": photos, "duplicates": self.duplicates},
            "classes": {name: {"right": r, "photos": n} for name, (r, n) in self.classes.items()},
            "confused": [{"class": a, "taken_for": b, "photos": n} for a, b, n in self.confused],
            "strangers": dict(zip(("refused", "photos"), self.strangers, strict=True)),
        }


def check_classes(test: ImageSet, known: Photos) -> None:
    if others := [name for name in test.classes if name not in known.classes]:
        if len(others) == len(test.classes):
            raise UserError(
                f"No test class ({some(others)}) is one of the classifier's ({some(known.classes)}). "
                "Name the folders alike."
            )
        logger.warning("Not in the accuracy, since the classifier has no such class: %s.", some(others))


def score(
    test: ImageSet, answers: Iterable[Prediction], known: Photos, advance: Callable[[int], None]
) -> Score:
    """`test` has been surveyed, and `answers` has one for each of its images."""
    tally = collections.Counter[tuple[str, str | None]]()
    by_content, pictures = (
        dict(zip(known.digests, known.names, strict=True)),
        dict(zip(known.names, known.thumbnails, strict=True)),
    )
    duplicates = []
    for index, (answer, small) in enumerate(zip(answers, thumbnails(test), strict=True)):
        tally[test.classes[test.labels[index]], answer.label] += 1
        advance(1)
        if original := by_content.get(np.asarray(test.digests)[index]):
            duplicates.append((test.names[index], original))
        elif answer.nearest and same_picture(pictures[answer.nearest], small):
            duplicates.append((test.names[index], answer.nearest))
    if duplicates:
        message = (
            "%d test photos are copies or near copies of support photos, which flatters the accuracy: %s."
        )
        logger.warning(message, len(duplicates), some([f"{a} = {b}" for a, b in duplicates]))
    sizes, ours = dict(zip(test.classes, np.bincount(test.labels).tolist(), strict=True)), set(known.classes)
    return Score(
        {name: (tally[name, name], size) for name, size in sizes.items() if name in ours},
        [(a, b, n) for (a, b), n in tally.most_common() if a != b and a in ours],
        (
            sum(tally[name, None] for name in sizes.keys() - ours),
            sum(sizes[name] for name in sizes.keys() - ours),
        ),
        duplicates,
    )
