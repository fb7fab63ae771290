"""The plain data classes in which a classifier reports its predictions and its review of the support."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A classifier's answer for one image."""

    path: str  # The path as given, or the index of an image that has none: "#3" is the fourth image.
    label: str | None  # None unless the status is "ok".
    score: float  # The estimated probability of the best class, given that the image is of some class.
    status: Literal["ok", "unknown", "unreadable"]
    ranking: tuple[tuple[str, float], ...] = ()  # The five best classes, with their scores.
    nearest: str | None = None  # The name of the most similar support photo.
    crop: tuple[float, ...] | None = None  # The view that counted most: x0, y0, x1, y1, from 0 to 1.
    # The in-distribution score that an automatic threshold judged. None with any other threshold.
    familiarity: float | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True)
class Suggestion:
    """An image that is worth labelling."""

    path: str  # As in `Prediction`.
    guess: str | None  # The most probable class. None if no photo is labelled yet.
    score: float | None  # The estimated probability of that class.
    status: Literal["ok", "unknown"]  # An "unknown" image looks like none of the classes.


@dataclasses.dataclass(frozen=True)
class Review:
    """The findings of cross-validating the support.

    Photos are given by their index in `Classifier.photos`.
    """

    tested: dict[str, tuple[int, int]]  # For each class, the number of correct and of held-out photos.
    confused: list[tuple[str, str, int]]  # A class, the one it was taken for, and how often; commonest first.
    suspects: list[tuple[int, str, float]]  # A photo, the class that it looks like, and that class's score.
    duplicates: list[tuple[int, int]]  # A photo, and a copy of it or another frame of its clip.
    mistaken: list[tuple[int, str]]  # A photo, and the class that it was taken for while held out.
    wanting: list[str]  # The classes that need more photos, the neediest first.
    stand_in: str | None  # The cheaper learner that was cross-validated in the method's place, if any.

    @property
    def accuracy(self) -> float | None:
        """The cross-validated accuracy in percent, or None if no class has two distinct photos."""
        right, count = map(sum, zip(*self.tested.values(), strict=True))
        return 100 * right / count if count else None


class Support(NamedTuple):
    """The support photos as a report shows them. Each field has one entry for each photo."""

    names: Sequence[str]
    class_names: Sequence[str]
    thumbnails: Sequence[bytes]  # JPEG files.
