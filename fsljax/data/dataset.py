"""Classes that hold labelled images, independently of how the images are stored."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

from fsljax.core import threads
from fsljax.core.progress import progress
from fsljax.data import copies, published
from fsljax.data.pixels.images import Record, decode
from fsljax.data.pixels.scale import Scale

SPLITS = ("train", "val", "test")
WHOLE = "all"  # The name of the only split of an unsplit data set.
_OPTIONAL_ARRAYS = ("boxes", "sizes", "digests", "blank", "given_groups")  # `ImageSet`'s optional arrays.
SIGNED_SIDE = 256  # For its signature, a large JPEG is decoded at a reduced size, but no smaller than this.


class Records(Protocol):
    """A sequence of stored images: a list, an array or a lazy reader.

    An implementation must be picklable, because that is how Grain's workers receive it.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Record: ...


@dataclasses.dataclass(frozen=True)
class _Selection:
    """A lazy view of the records at the given indices."""

    records: Records
    indices: Int[np.ndarray, " image"]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Record:
        return self.records[int(self.indices[index])]


class ChainedRecords:
    """A lazy concatenation of several `Records`."""

    def __init__(self, parts: Sequence[Records]) -> None:
        self.parts, self.starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Record:
        part = bisect.bisect_right(self.starts, index) - 1
        return self.parts[part][index - self.starts[part]]


@dataclasses.dataclass(frozen=True, eq=False)
class ImageSet:
    """The labelled images of one split. Classes are sorted by name, and images by class."""

    names: Sequence[str]  # Unique within the data set; for a file, its path from the set's root.
    labels: Int[np.ndarray, " image"]
    classes: Sequence[str]
    records: Records = dataclasses.field(repr=False)  # Grain names a transform by its repr.
    # Ground-truth boxes as (x0, y0, x1, y1), relative to the image's size; NaN where there is none.
    boxes: Float[np.ndarray, "image 4"] | None = None
    # `sizes` and `digests` are filled by `survey`, or from the source's index if it has one.
    sizes: Int[np.ndarray, "image 2"] | None = None  # Width and height.
    digests: np.ndarray | None = None  # A 64-bit hash of each image's stored content.
    scale: Scale | None = None  # Maps images that are not 8-bit to 8 bits. It is filled by `survey`.
    blank: Bool[np.ndarray, " image"] | None = None  # Marks single-colour images, once they have been read.
    given_groups: np.ndarray | None = None  # What `groups` returns without a search, if this is set.

    @classmethod
    def build(cls, names: Sequence[str], class_names: Sequence[str], records: Records) -> "ImageSet":
        """Builds a set from each image's name and class name. Within a class, images keep their order."""
        classes, labels = np.unique(np.array(class_names, dtype=object), return_inverse=True)
        images = cls(names, labels.astype(np.int32), classes.tolist(), records)
        return images.take(np.argsort(labels, kind="stable"))

    @classmethod
    def joined(cls, sets: Sequence["ImageSet"]) -> "ImageSet":
        """Merges several sets into one.

        Classes with the same name become one class. If an image's name occurs twice, the first image is kept.
        """
        names = [name for images in sets for name in images.names]
        class_names = [np.array(images.classes, dtype=object)[images.labels] for images in sets]
        classes, labels = np.unique(np.concatenate(class_names), return_inverse=True)
        extras = {name: [getattr(images, name) for images in sets] for name in _OPTIONAL_ARRAYS}
        whole = cls(
            names=names,
            labels=labels.astype(np.int32),
            classes=classes.tolist(),
            records=ChainedRecords([images.records for images in sets]),
            scale=next((images.scale for images in sets if images.scale), None),
            **{
                name: np.concatenate(arrays)
                for name, arrays in extras.items()
                if all(array is not None for array in arrays)
            },
        )
        kept = np.sort(np.unique(np.array(names, dtype=object), return_index=True)[1])
        return whole.take(kept[np.argsort(labels[kept], kind="stable")])

    def __len__(self) -> int:
        return len(self.names)

    def open(self, index: int, reduce: int = 1) -> Image.Image:
        """Decodes one image to upright RGB. A JPEG may come back up to `reduce` times smaller."""
        return decode(self.records[index], self.names[index], reduce, self.scale)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """A value for each image, which is equal for near copies. `survey` must have read the images.

        The groups are found on first use, so a split that is only trained on never pays for them.
        """
        if self.given_groups is not None:
            return self.given_groups
        signatures = np.empty((len(self), copies.SIDE, copies.SIDE, 3), np.uint8)
        self.fill_signatures(signatures, np.arange(len(self)))
        return copies.group_copies(signatures, self.digests)

    def fill_signatures(self, signatures: copies.Signatures, indices: Int[np.ndarray, " chosen"]) -> None:
        """Decodes the surveyed images at `indices`, and writes their rows of `signatures`."""
        reductions = np.maximum(np.asarray(self.sizes).min(axis=1) // SIGNED_SIDE, 1).tolist()

        def sign(position: int) -> None:
            index = int(indices[position])
            signatures[index] = copies.signature(self.open(index, reductions[index]))
            advance(1)

        with progress("Looking for near copies", len(indices), "images") as advance:
            threads.visit_all(sign, range(len(indices)))

    def ignoring_near_copies(self) -> "ImageSet":
        """Returns the same surveyed images, of which only identical files share a group."""
        return dataclasses.replace(self, given_groups=self.digests)

    def take(self, indices: Int[np.ndarray, " chosen"]) -> "ImageSet":
        """Returns the images at `indices`, with the remaining classes renumbered from 0."""
        kept, labels = np.unique(self.labels[indices], return_inverse=True)
        extras = {name: getattr(self, name) for name in _OPTIONAL_ARRAYS}
        return ImageSet(
            names=[self.names[index] for index in indices],
            labels=labels.astype(np.int32),
            classes=[self.classes[label] for label in kept],
            records=_Selection(self.records, indices),
            scale=self.scale,
            **{name: value[indices] for name, value in extras.items() if value is not None},
        )

    def of_classes(self, classes: Collection[str]) -> "ImageSet":
        """Returns the images that belong to the named classes."""
        wanted = np.array([name in classes for name in self.classes])
        return self.take(np.flatnonzero(wanted[self.labels]))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """An opened data set, with an `ImageSet` for each split."""

    path: str
    layout: str  # Describes the storage format that was recognised, such as "class folders".
    splits: dict[str, ImageSet]  # Some of SPLITS, or WHOLE alone.
    synthetic: bool = False

    @property
    def benchmark(self) -> str:
        """The name of the published benchmark with these classes, or an empty string if there is none.

        If the data set has splits, each must have the same classes as the published split of that name.
        """
        classes = {split: images.classes for split, images in self.splits.items()}
        return published.with_classes(classes[WHOLE]) if WHOLE in classes else published.with_split(classes)
