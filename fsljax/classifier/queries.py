"""Reads unlabelled images a chunk at a time, so that memory does not grow with their number."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Int

from fsljax.classifier import inputs
from fsljax.core.errors import UserError
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.data.pixels.scale import Scale

logger = logging.getLogger(__name__)

CHUNK = 256  # The usual number of images in a chunk.
_CHUNK_BYTES = 64 * 2**20  # A chunk that exceeds this is decoded again when it is embedded.


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some consecutive images that have been read."""

    names: Sequence[str]  # The name of each image, readable or not.
    readable: ImageSet
    positions: Int[np.ndarray, " readable"]  # The index in `names` of each readable image.
    faults: list[str]  # An error message for each of the others.

    def all_images(self) -> ImageSet:
        """Returns the images, and raises UserError if one of them could not be read."""
        if self.faults:
            raise UserError(self.faults[0])
        return self.readable


def read_in_chunks(images: inputs.Images, size: int | None, scale: Scale | None) -> Iterator[Chunk]:
    """Reads `size` images at a time, or all at once if `size` is None.

    `scale` is a classifier's mapping of high bit depths to 8 bits. An image that it does not cover is scaled
    by its own values, so that no query affects another. If `scale` is None, the chunk's images choose one
    together.
    """
    remaining, start = inputs.each_image(images), 0
    while items := list(itertools.islice(remaining, size)):
        sources = inputs.Sources(items, start)
        names = [sources.name(index) for index in range(len(sources))]
        unlabelled = ImageSet(
            names=names, labels=np.zeros(len(names), np.int32), classes=[""], records=sources
        )
        read = survey.read_all(unlabelled, memory=_CHUNK_BYTES, scale=scale, apart=scale is not None)
        yield Chunk(names=names, readable=read.images, positions=read.kept, faults=read.faults)
        start += len(items)


def read_pictures(
    images: inputs.Images, scale: Scale | None, skipped: Callable[[int], None]
) -> Iterator[ImageSet]:
    """Yields the images in chunks, without the blank ones and with a warning for each unreadable one.

    `skipped` is called with the number of images that a chunk leaves out.
    """
    for chunk in read_in_chunks(images, CHUNK, scale):
        for fault in chunk.faults:
            logger.warning("%s", fault)
        pictures = chunk.readable.take(np.flatnonzero(~np.asarray(chunk.readable.blank, bool)))
        skipped(len(chunk.names) - len(pictures))
        if len(pictures):
            yield pictures
