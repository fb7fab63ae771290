"""The ways in which a caller hands over images: folders, paths, arrays and PIL images."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fsljax.core.errors import UserError
from fsljax.core.storage import locate
from fsljax.data.dataset import WHOLE, ImageSet
from fsljax.data.images import Record, UnreadableImage
from fsljax.data.sources import folders

Source = Any  # A path, a PIL image, or anything that NumPy takes for [height, width, channel].
_CHANNELS = (1, 3, 4)


@dataclasses.dataclass(frozen=True)
class Sources:
    """`Records` that converts an image only when it is read."""

    items: Sequence[Source]
    start: int = 0  # The place of the first among all that the caller gave.

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Record:
        if is_path(item := self.items[index]):
            return str(locate(item))
        return (_from_pil if isinstance(item, Image.Image) else _from_array)(item, self.name(index))

    def name(self, index: int) -> str:
        return os.fspath(item) if is_path(item := self.items[index]) else f"#{self.start + index}"


def is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def each_image(images: Any) -> Iterator[Source]:
    """From one image, a folder, a stack of images, or an iterable of images and folders."""
    if is_path(images) and not (os.fspath(images) and locate(images).exists()):
        raise UserError(f"There is no file or folder {os.fspath(images)!r}.")
    for item in [images] if _is_single(images) else images:
        if not (is_path(item) and os.fspath(item) and locate(item).is_dir()):
            yield item
        elif found := folders.list_images(item):
            yield from found
        else:
            raise UserError(f"Found no images in {item}.")


def labelled(images: Any, labels: Iterable[object] | str | None) -> ImageSet:
    """Class folders, or images with a label each or one for all. A file's name is its path as given."""
    if labels is None:
        if not is_path(images):
            raise UserError("Give labels with these images, or a folder that has a folder for each class.")
        return _class_folders(images)
    sources = Sources(list(each_image(images)))
    if not len(sources):
        raise UserError("There are no images to learn from.")
    given = labels.tolist() if hasattr(labels, "tolist") else labels
    each = given if isinstance(given, Iterable) and not isinstance(given, str) else [given] * len(sources)
    classes = [str(label) for label in each]
    if len(classes) != len(sources):
        raise UserError(f"There are {len(sources)} images but {len(classes)} labels. Give one for each.")
    if "" in classes:
        raise UserError(f"The image {sources.name(classes.index(''))} has an empty label. Name its class.")
    return ImageSet.build([sources.name(index) for index in range(len(sources))], classes, sources)


def _class_folders(folder: Any) -> ImageSet:
    if not os.fspath(folder) or not locate(folder).is_dir():
        raise UserError(f"There is no folder {os.fspath(folder)!r}. Give one with a folder for each class.")
    if (dataset := folders.read(locate(folder))) is None:
        raise UserError(f"Found no images in {folder}. Expected a folder of images for each class.")
    if WHOLE not in dataset.splits:
        raise UserError(f"{folder} holds the splits {', '.join(dataset.splits)}. Give one split's folder.")
    images = dataset.splits[WHOLE]
    return dataclasses.replace(images, names=[os.path.join(folder, name) for name in images.names])


def _is_single(images: Any) -> bool:
    if is_path(images) or isinstance(images, Image.Image):
        return True
    shape = tuple(getattr(images, "shape", ()))
    # Three planes are more likely one image with its channels first than three grey images.
    return len(shape) == 2 or (len(shape) == 3 and (shape[-1] in _CHANNELS or shape[0] == 3))


def _from_pil(image: Image.Image, name: str) -> np.ndarray:
    try:
        image = ImageOps.exif_transpose(image)
    except Exception as error:  # Pillow reads a file only now, and its decoders raise many types.
        raise UnreadableImage(f"Cannot read the image {name}: {error}.") from error
    if not image.mode.startswith(("I", "F")):  # Those are scaled when they are decoded.
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def _from_array(item: Any, name: str) -> np.ndarray:
    pixels = np.asarray(item)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in _CHANNELS)):
        raise UserError(
            f"The image {name} has the shape {pixels.shape}. Give a path, a PIL image, or an array "
            "[height, width] or [height, width, channel] with 1, 3 or 4 channels."
        )
    if pixels.dtype == np.uint8:
        return pixels
    top = {"f": 1, "b": 1, "i": 255, "u": 65535 if pixels.itemsize == 2 else 255}.get(pixels.dtype.kind)
    if top is None or not 0 <= pixels.min() <= pixels.max() <= top:
        raise UserError(
            f"The image {name} is {pixels.dtype} and out of range. Give whole numbers from 0 to 255 or "
            "floats from 0 to 1, not standardised: the backbone does that."
        )
    return np.rint(pixels * (255 / top)).astype(np.uint8)
