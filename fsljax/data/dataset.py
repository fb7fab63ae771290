"""Labelled images, whatever they are stored in."""

import bisect
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

from fsljax.data import published
from fsljax.data.images import Record, decode
from fsljax.data.scale import Scale

SPLITS = ("train", "val", "test")
WHOLE = "all"  # The one split of a set that comes without any.
_EXTRAS = ("boxes", "sizes", "digests", "blank")  # Of each image.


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


class Chain:
    """Several `Records`, one after another."""

    def __init__(self, parts: Sequence[Records]) -> None:
        self.parts, self.starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Record:
        part = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part][index - self.starts[part]]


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
    scale: Scale | None = None  # How frames that are not 8-bit become pixels. `survey` finds it.
    blank: Bool[np.ndarray, " image"] | None = None  # One colour all over. Known once the images were read.

    @classmethod
    def build(cls, names: Sequence[str], class_names: Sequence[str], records: Records) -> "ImageSet":
        """From each image's name and class name. Within a class, images keep the order given."""
        classes, labels = np.unique(np.array(class_names, dtype=object), return_inverse=True)
        images = cls(names, labels.astype(np.int32), classes.tolist(), records)
        return images.take(np.argsort(labels, kind="stable"))

    @classmethod
    def joined(cls, sets: Sequence["ImageSet"]) -> "ImageSet":
        """One set, in which classes of the same name are one class. An image named twice is kept once."""
        names = [name for images in sets for name in images.names]
        each = np.concatenate([np.array(images.classes, dtype=object)[images.labels] for images in sets])
        classes, labels = np.unique(each, return_inverse=True)
        extras = {name: [getattr(images, name) for images in sets] for name in _EXTRAS}
        whole = cls(
            names=names,
            labels=labels.astype(np.int32),
            classes=classes.tolist(),
            records=Chain([images.records for images in sets]),
            scale=next((images.scale for images in sets if images.scale), None),
            **{
                name: np.concatenate(each)
                for name, each in extras.items()
                if all(e is not None for e in each)
            },
        )
        once = np.sort(np.unique(np.array(names, dtype=object), return_index=True)[1])
        return whole.take(once[np.argsort(labels[once], kind="stable")])

    def __len__(self) -> int:
        return len(self.names)

    def open(self, index: int, reduce: int = 1) -> Image.Image:
        return decode(self.records[index], self.names[index], reduce, self.scale)

    def take(self, indices: Int[np.ndarray, " chosen"]) -> "ImageSet":
        """These images, with the classes that are left numbered afresh."""
        kept, labels = np.unique(self.labels[indices], return_inverse=True)
        extras = {name: getattr(self, name) for name in _EXTRAS}
        return ImageSet(
            names=[self.names[index] for index in indices],
            labels=labels.astype(np.int32),
            classes=[self.classes[label] for label in kept],
            records=_Selection(self.records, indices),
            scale=self.scale,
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

    @property
    def benchmark(self) -> str:
        """The published benchmark that has these classes, in these splits if there are any. Else empty."""
        classes = {split: images.classes for split, images in self.splits.items()}
        return published.with_classes(classes[WHOLE]) if WHOLE in classes else published.with_split(classes)
