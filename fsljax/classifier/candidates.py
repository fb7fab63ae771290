"""Collects a little of each image that streams through a classifier, and then suggests which to label."""

import numpy as np

from fsljax.classifier import suggestions
from fsljax.classifier.findings import Suggestion
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.photos import signatures, thumbnails
from fsljax.classifier.pile import LabelledPictures
from fsljax.data import copies
from fsljax.data.dataset import ImageSet
from fsljax.learners import Rows


class Candidates:
    """The images that might be labelled next. Each takes about 6 kB.

    `fitted` is None if no photo is labelled yet.
    """

    def __init__(self, fitted: FittedClassifier | None):
        self._fitted = fitted
        self._names: list[str] = []
        # Each of these has one entry for each call of `add`.
        self._digests: list[np.ndarray] = []
        self._signatures: list[copies.Signatures] = []
        self._sketches: list[suggestions.Sketches] = []
        self._assessments: list[suggestions.Assessment] = []

    def __len__(self) -> int:
        return len(self._names)

    def add(self, images: ImageSet, rows: Rows) -> None:
        """Adds surveyed images, whose features are `rows`."""
        self._names += images.names
        self._digests.append(np.asarray(images.digests))
        self._signatures.append(signatures(thumbnails(images)))
        self._sketches.append(suggestions.sketch(rows))
        if self._fitted:
            self._assessments.append(_assess(self._fitted, rows))

    def suggest(self, count: int) -> list[Suggestion]:
        """Returns up to `count` images to label, with those that look like no known class last.

        No copy or near copy of a labelled photo is among them, and no image twice.
        """
        if not self._names:
            return []
        sketches = np.concatenate(self._sketches)
        eligible = np.zeros(len(self), bool)
        eligible[np.unique(np.concatenate(self._digests), return_index=True)[1]] = True
        if self._fitted is None:
            choice = suggestions.choose(sketches, count, eligible=eligible)
            return [Suggestion(self._names[index], None, None, "ok") for index in choice.known]

        photos, classes = self._fitted.photos, self._fitted.classes
        assessment = suggestions.Assessment(*map(np.concatenate, zip(*self._assessments, strict=True)))
        if photos:
            labelled = LabelledPictures(photos)
            eligible &= ~np.concatenate(list(map(labelled.holds, self._digests, self._signatures)))
            choice = suggestions.choose_for(self._fitted.calibrated, sketches, assessment, count, eligible)
        else:  # The classes have only names.
            choice = suggestions.choose(sketches, count, doubt=assessment.doubt, eligible=eligible)
        return [
            Suggestion(
                path=self._names[index],
                guess=classes[assessment.guess[index]],
                score=float(assessment.score[index]),
                status="unknown" if rank >= len(choice.known) else "ok",
            )
            for rank, index in enumerate([*choice.known, *choice.unknown])
        ]


def _assess(fitted: FittedClassifier, rows: Rows) -> suggestions.Assessment:
    calibrated = fitted.calibrated
    if not fitted.by_name:
        return suggestions.assess(calibrated, rows, calibrated.fitted(rows))
    # The support's familiarity says nothing of the classes that have no photo, so it rules no image out.
    probabilities = fitted.probabilities(rows)
    return suggestions.Assessment(
        guess=probabilities.argmax(1),
        score=probabilities.max(1),
        doubt=suggestions.doubts(probabilities),
        familiarity=np.full(len(rows), np.inf),
    )
