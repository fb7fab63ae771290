"""Labelled images, whatever they are stored in."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from fsljax.data.images import Record, decode

SPLITS = ("train", "val", "test")
WHOLE = "all"  # The one split of a set that comes without any.


class Records(Protocol):
    """A list, an array of images or a lazy reader. Grain's workers get it by pickling."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Record: ...


@dataclasses.dataclass(frozen=True)
class _Selection:
    records: Records
    indices: Int[np.ndarray, " image"]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Record:
        return self.records[int(self.indices[index])]


@dataclasses.dataclass(frozen=True, eq=False)
class ImageSet:
    """One split. Classes are sorted by name, and images by class."""

    names: Sequence[str]  # Unique within the data set; for a file, its path from the set's root.
    labels: Int[np.ndarray, " image"]
    classes: Sequence[str]
    records: Records
    # True boxes as (x0, y0, x1, y1), relative to the image's size; NaN where there is none.
    boxes: Float[np.ndarray, "image 4"] | None = None
    # These two are known once `survey` has read every image, or the source has an index.
    sizes: Int[np.ndarray, "image 2"] | None = None  # Width and height.
    digests: np.ndarray | None = None  # A 64-bit hash of each image's stored content.

    @classmethod
    def build(cls, names: Sequence[str], class_names: Sequence[str], records: Records) -> "ImageSet":
        """From each image's name and class name. Within a class, images keep the order given."""
        classes, labels = np.unique(np.array(class_names, dtype=object), return_inverse=True)
        images = cls(names, labels.astype(np.int32), classes.tolist(), records)
        return images.take(np.argsort(labels, kind="stable"))

    def __len__(self) -> int:
        return len(self.names)

    def open(self, index: int, reduce: int = 1) -> Image.Image:
        return decode(self.records[index], self.names[index], reduce)

    def take(self, indices: Int[np.ndarray, " chosen"]) -> "ImageSet":
        """These images, with the classes that are left numbered afresh."""
        kept, labels = np.unique(self.labels[indices], return_inverse=True)
        extras = {name: getattr(self, name) for name in ("boxes", "sizes", "digests")}
        return ImageSet(
            names=[self.names[index] for index in indices],
            labels=labels.astype(np.int32),
            classes=[self.classes[label] for label in kept],
            records=_Selection(self.records, indices),
            **{name: value[indices] for name, value in extras.items() if value is not None},
        )

    def of_classes(self, classes: Collection[str]) -> "ImageSet":
        wanted = np.array([name in classes for name in self.classes])
        return self.take(np.flatnonzero(wanted[self.labels]))


@dataclasses.dataclass(frozen=True)
class Dataset:
    path: str
    layout: str  # The form it was recognised as, in words.
    splits: dict[str, ImageSet]  # Some of SPLITS, or WHOLE alone.
    synthetic: bool = False
