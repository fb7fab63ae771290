"""Accepts images in the forms that a caller may give: folders, paths, files' bytes, arrays and PIL images."""

import dataclasses
import functools
import io
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike
from PIL import Image

from fsljax.core.errors import UserError
from fsljax.core.storage import locate
from fsljax.core.text import abbreviate, path_key
from fsljax.data.dataset import ImageSet
from fsljax.data.layout import Layout
from fsljax.data.pixels.images import Record, from_pil
from fsljax.data.sources import folders, open_dataset

logger = logging.getLogger(__name__)

# One image: a path, a file's bytes, a PIL image, or an array [height, width] or [height, width, channel].
ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | ArrayLike
Images = ImageInput | Iterable[ImageInput]  # One image, a folder, a stack, or an iterable of those.
Labels = ArrayLike | Iterable[str | int]  # One label for all images, or one for each.

_BYTES = bytes | bytearray | memoryview
_CHANNELS = (1, 3, 4)
_FORMS = "a path, a file's bytes, a PIL image, or an array [height, width] or [height, width, channel]"
_SUPPORT_AMONG_QUERIES = (
    "The queries include all of the support, whose classes are %s. If one of those holds the photos to "
    "sort, give only that folder as the queries."
)


@dataclasses.dataclass(frozen=True)
class Sources:
    """A caller's images as `Records`. Each image is converted only when it is read."""

    items: Sequence[ImageInput]
    start: int = 0  # The index of the first item among all the images that the caller gave.

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Record:
        item = self.items[index]
        if is_path(item):
            return str(locate(item))
        if isinstance(item, _BYTES):
            return bytes(item)
        if isinstance(item, Image.Image):
            return from_pil(item, self.name(index))
        return _from_array(item, self.name(index))

    def name(self, index: int) -> str:
        """Returns the image's path as given, or its index, as in "#3", if it has no path."""
        item = self.items[index]
        return os.fspath(item) if is_path(item) else f"#{self.start + index}"


def is_path(item: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(item, str | os.PathLike)


def each_image(images: Images) -> Iterator[ImageInput]:
    """Yields each image of a single image, a folder, a stack, or an iterable of images and folders."""
    if is_path(images) and not (os.fspath(images) and locate(images).exists()):
        raise UserError(f"There is no file or folder {os.fspath(images)!r}.")
    for item in _items(images):
        if not (is_path(item) and os.fspath(item) and locate(item).is_dir()):
            yield item
        elif found := folders.list_images(item):
            yield from found
        else:
            raise UserError(f"Found no images in {item}.")


def labelled(
    images: Images | ImageSet,
    labels: Labels | None,
    layout: Layout | None = None,
    queries: Iterable[str | os.PathLike] = (),
    known: Sequence[str] | None = None,
) -> ImageSet:
    """Returns a labelled set from a data set's folder, or from images with a label each or one for all.

    A file is named by its path as given. `queries` are the files and folders that will be classified. Those
    that lie in the data set's folder are not taken for a class. `known` are the classes of the classifier
    that the images are for, if it has any yet. They help to tell which level of nested folders is the class.
    """
    if isinstance(images, ImageSet):
        return images
    if labels is None:
        if not is_path(images):
            raise UserError("Give labels with these images, or a folder that has a folder for each class.")
        folder, layout = os.fspath(images), layout or Layout()
        if known is not None:
            layout = dataclasses.replace(layout, known_classes=tuple(known))
        return _without_queries(_data_set(folder, layout), folder, queries)
    sources = Sources(list(each_image(images)))
    if not len(sources):
        raise UserError("There are no images to learn from.")
    given = _to_python(labels)
    if isinstance(given, Mapping | set):
        raise UserError(f"Give the labels as a list in the images' order, not as a {type(given).__name__}.")
    several = isinstance(given, Iterable) and not isinstance(given, str)
    each = list(given) if several else [given] * len(sources)
    if len(each) != len(sources):
        raise UserError(f"There are {len(sources)} images but {len(each)} labels. Give one for each.")
    names = [sources.name(index) for index in range(len(sources))]
    return ImageSet.build(names, list(map(_class_name, each, names)), sources)


def class_names(labels: Labels) -> list[str]:
    """Returns one label, or a collection of them, as a list of class names."""
    given = _to_python(labels)
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(_to_python(label)) for label in (given if several else [given])]


def spelt_as(images: ImageSet, known: Iterable[str]) -> ImageSet:
    """Renames each class to its `known` name if macOS or another locale encodes the same name differently."""
    ours = {name: name for name in known}
    alike = {path_key(name): name for name in ours}
    return renamed(images, [ours.get(name) or alike.get(path_key(name), name) for name in images.classes])


def renamed(images: ImageSet, classes: list[str]) -> ImageSet:
    """Gives each class the name at its index in `classes`. Those that get the same name become one."""
    same = classes == list(images.classes)
    return images if same else ImageSet.joined([dataclasses.replace(images, classes=classes)])


def _data_set(folder: str, layout: Layout) -> ImageSet:
    """Opens a data set that has a single split, and prefixes its images' names with `folder`."""
    place = str(locate(folder)) if folder and locate(folder).exists() else folder
    dataset = open_dataset(place, dataclasses.replace(layout, top_folders=True))
    if len(dataset.splits) > 1:
        raise UserError(
            f"{folder} holds the splits {', '.join(dataset.splits)}. Give one split's folder, or its list "
            "with --labels, or take them all with --pool-splits."
        )
    (images,) = dataset.splits.values()
    # The reader may have descended into the folder's only subfolder.
    root = folder.rstrip("/") + dataset.path.removeprefix(place) if dataset.path.startswith(place) else folder
    return dataclasses.replace(images, names=[os.path.join(root, name) for name in images.names])


def _without_queries(images: ImageSet, folder: str, queries: Iterable[str | os.PathLike]) -> ImageSet:
    """Removes from the support the queries that lie in its folder, so that they do not become a class.

    These are the images inside a folder of queries, and any class of several images that are all queries. A
    few support photos that are given as queries, to try the classifier, stay in the support.
    """
    real = functools.cache(lambda path: Path(os.path.realpath(path)))

    # A link to a file is not followed, since the support may consist of links to some of the queries.
    def place(path: str) -> Path:
        return real(path) if os.path.isdir(path) else real(os.path.dirname(path)) / os.path.basename(path)

    root = real(str(locate(folder)))
    given = {place(str(locate(query))) for query in queries}
    asked = given - {root, *root.parents}
    if asked != given:
        logger.warning(_SUPPORT_AMONG_QUERIES, abbreviate(images.classes, 10))
    if not asked or not isinstance(images.records[0], str):
        return images
    files = [place(str(images.records[index])) for index in range(len(images))]
    named = np.array([file in asked for file in files])
    within = np.array([not asked.isdisjoint(file.parents) for file in files])
    sizes = np.bincount(images.labels)
    whole_classes = (np.bincount(images.labels, named) == sizes) & (sizes > 1)
    unsorted = within | whole_classes[images.labels]

    def classes(chosen: Bool[np.ndarray, " image"]) -> str:
        return abbreviate([images.classes[label] for label in np.unique(images.labels[chosen])])

    if unsorted.all():
        if len(asked) == 1 and root in asked.pop().parents:
            raise UserError(f"All the support found in {folder} lies among the queries. Keep the two apart.")
        logger.warning(_SUPPORT_AMONG_QUERIES, abbreviate(images.classes, 10))
        return images
    in_both = named & ~unsorted
    if in_both.any():
        logger.warning("Some queries are also support photos, of the classes: %s.", classes(in_both))
    if unsorted.any():
        logger.warning(
            "Leaving %d queries that lie in %s out of the support, from: %s. If that is a class, give a copy "
            "as the queries.",
            unsorted.sum(),
            folder,
            classes(unsorted),
        )
    return images.take(np.flatnonzero(~unsorted))


def _items(images: Any) -> Iterable[ImageInput]:
    """Wraps a single image or path in a list, and returns a collection of them as an iterable."""
    if is_path(images) or isinstance(images, Image.Image | _BYTES):
        return [images]
    many = isinstance(images, Iterable) or hasattr(images, "__getitem__")
    if not many or isinstance(images, Mapping | io.IOBase) or getattr(images, "ndim", None) == 0:
        raise UserError(f"Cannot take this {type(images).__name__} for images. An image is {_FORMS}.")
    shape = tuple(getattr(images, "shape", ()))
    # scikit-learn may pass paths or images as a matrix with one column.
    if shape[1:] == (1,) and (column := np.asarray(images)).dtype.kind in "OSU":
        return column[:, 0]
    # Three planes are more likely one image with its channels first than three grey images.
    single = len(shape) == 2 or (len(shape) == 3 and (shape[-1] in _CHANNELS or shape[0] == 3))
    return [images] if single else images


def _to_python(value: Any) -> Any:
    """Converts an array or a NumPy scalar to Python values, and bytes to text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _class_name(label: object, image: str) -> str:
    label = _to_python(label)
    if isinstance(label, list):
        raise UserError(f"The image {image} has a list as its label. Give each image one name or number.")
    if label is None or str(label) == "" or (isinstance(label, float) and np.isnan(label)):
        raise UserError(f"The image {image} has an empty label. Name its class.")
    return str(label)


def _from_array(item: ImageInput, name: str) -> np.ndarray:
    try:
        pixels = np.asarray(item)
        pixels = np.array(pixels.tolist()) if pixels.dtype == object else pixels
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"The image {name} cannot be made an array ({error}). Give {_FORMS}.") from error
    if not pixels.ndim or pixels.dtype.kind not in "buif":
        found = f"an array of {pixels.dtype}" if pixels.ndim else f"of type {type(item).__name__}"
        raise UserError(f"The image {name} is {found}. Give {_FORMS}.")
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in _CHANNELS)):
        raise UserError(
            f"The image {name} has the shape {pixels.shape}. Give {_FORMS} with 1, 3 or 4 channels."
        )
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:  # 16-bit values are scaled later, like a file's.
        return pixels
    top = 1 if pixels.dtype.kind in "fb" else 255
    if not 0 <= pixels.min() <= pixels.max() <= top:
        raise UserError(
            f"The image {name} is {pixels.dtype} and out of range. Give whole numbers from 0 to 255, uint16, "
            "or floats from 0 to 1, not standardised: the backbone does that."
        )
    return np.rint(pixels * (255 / top)).astype(np.uint8)
