"""What a classifier reports, as plain data."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple


@dataclasses.dataclass(frozen=True)
class Prediction:
    path: str  # As given; "#3" for the fourth image if that is no file.
    label: str | None  # None unless the status is "ok".
    score: float  # The estimated probability of the best class, given that the image is of some class.
    status: Literal["ok", "unknown", "unreadable"]
    ranking: tuple[tuple[str, float], ...] = ()  # The five best classes, with their scores.
    nearest: str | None = None  # The name of the most similar support photo.
    crop: tuple[float, ...] | None = None  # The view that counted most: x0, y0, x1, y1, from 0 to 1.


@dataclasses.dataclass(frozen=True)
class Review:
    """Photos are given by their place in `Classifier.photos`."""

    tested: dict[str, tuple[int, int]]  # For each class, the held-out photos that were right, and all.
    confused: list[tuple[str, str, int]]  # A class, the one it was taken for, and how often; commonest first.
    suspects: list[tuple[int, str, float]]  # A photo, the class that it looks like, and that class's score.
    duplicates: list[tuple[int, int]]
    mistaken: list[tuple[int, str]]  # A photo, and the class that it was taken for while held out.
    wanting: list[str]  # The classes that need more photos, the neediest first.
    stand_in: str | None  # The cheaper classifier that these findings are of, if the method named one.

    @property
    def accuracy(self) -> float | None:
        """Cross-validated, in percent. None if no class has two different photos."""
        right, count = map(sum, zip(*self.tested.values(), strict=True))
        return 100 * right / count if count else None


class Support(NamedTuple):
    """One entry for each support photo."""

    names: Sequence[str]
    class_names: Sequence[str]
    thumbnails: Sequence[bytes]  # JPEG files.
