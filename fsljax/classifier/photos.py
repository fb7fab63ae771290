"""Stores what a classifier needs of each support photo, so that it never reads the file again."""

import dataclasses
import functools
import io
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Bool, Int, UInt64
from PIL import Image

from fsljax.core.errors import UserError
from fsljax.data import copies
from fsljax.data.dataset import ImageSet
from fsljax.data.pixels.scale import Scale
from fsljax.features.embed import Embedder
from fsljax.features.method import Method
from fsljax.learners import Rows

THUMBNAIL = 128  # Pixels on the longer side.


@dataclasses.dataclass(frozen=True, eq=False)
class Photos:
    """The embedded support photos.

    They are sorted by class and then by content, so that no answer depends on the order in which they were
    added.
    """

    names: list[str]
    class_names: list[str]  # One for each photo.
    digests: UInt64[np.ndarray, " photo"]  # A hash of each photo's content.
    rows: Rows  # The photos' features.
    thumbnails: list[bytes]  # JPEG files.
    # How images of more than 8 bits are mapped to 8 bits. Queries are read at the same scale.
    pixel_scale: Scale

    @classmethod
    def none(cls) -> "Photos":
        """Returns the support of a classifier that knows its classes by name alone."""
        features = np.zeros((0, 1), np.float32)
        rows = Rows.of(features[:, None], readouts=[features])
        return cls(
            names=[], class_names=[], digests=np.zeros(0, np.uint64), rows=rows, thumbnails=[], pixel_scale={}
        )

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.class_names))

    @functools.cached_property
    def labels(self) -> Int[np.ndarray, " photo"]:
        number = {name: label for label, name in enumerate(self.classes)}
        return np.array([number[name] for name in self.class_names], int)

    def groups(self) -> Int[np.ndarray, " photo"]:
        """Returns for each photo the first photo, of any class, that shows the same picture."""
        return copies.group_copies(signatures(self.thumbnails), self.digests)

    def holds(self, images: ImageSet) -> Bool[np.ndarray, " image"]:
        """Marks the surveyed images whose exact content is already here, in the same class."""
        known = set(zip(self.class_names, self.digests.tolist(), strict=True))
        keys = zip(images.labels, np.asarray(images.digests).tolist(), strict=True)
        return np.array([(images.classes[label], digest) in known for label, digest in keys])

    def take(self, rows: Int[np.ndarray, " row"]) -> "Photos":
        """Returns the photos at these indices, sorted by class and content."""
        order = sorted(rows.tolist(), key=lambda i: (self.class_names[i], self.digests[i], self.names[i]))
        return Photos(
            names=[self.names[i] for i in order],
            class_names=[self.class_names[i] for i in order],
            digests=self.digests[order],
            rows=self.rows[order],
            thumbnails=[self.thumbnails[i] for i in order],
            pixel_scale=self.pixel_scale,
        )

    def joined(self, newer: "Photos") -> "Photos":
        """Returns the photos of both sets, sorted, with the pixel scale of `newer`."""
        return Photos(
            names=self.names + newer.names,
            class_names=self.class_names + newer.class_names,
            digests=np.concatenate([self.digests, newer.digests]),
            rows=self.rows.joined(newer.rows),
            thumbnails=self.thumbnails + newer.thumbnails,
            pixel_scale=newer.pixel_scale,
        ).take(np.arange(len(self) + len(newer)))


def embed_rows(embed: Embedder, method: Method, images: ImageSet) -> Rows:
    """Embeds the method's views of each image, and raises UserError if a feature is not finite."""
    rows = method.views(embed, images, None, method.needs)
    if not np.isfinite(rows.views).all():
        raise UserError("The backbone gives NaN or infinite features. Check its weights.")
    return rows


def embed_photos(embed: Embedder, method: Method, images: ImageSet) -> Photos:
    """Embeds labelled images that `survey` has read, and makes their thumbnails.

    An image that has no path is named after its class and its digest.
    """
    digests = np.asarray(images.digests)
    class_names = [images.classes[label] for label in images.labels]
    names = [
        f"{class_name}#{digest >> 32:08x}" if name[0] == "#" and name[1:].isdigit() else name
        for name, class_name, digest in zip(images.names, class_names, digests.tolist(), strict=True)
    ]
    photos = Photos(
        names=names,
        class_names=class_names,
        digests=digests,
        rows=embed_rows(embed, method, images),
        thumbnails=list(thumbnails(images)),
        pixel_scale=dict(images.scale or {}),
    )
    return photos.take(np.arange(len(photos)))


def thumbnail(image: Image.Image) -> bytes:
    """Returns the image as a JPEG file, scaled so that its longer side is `THUMBNAIL` pixels."""
    scale = THUMBNAIL / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    buffer = io.BytesIO()
    image.resize(size, reducing_gap=3).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def signatures(files: Iterable[bytes]) -> copies.Signatures:
    """Returns the signatures by which copies are found, from JPEG thumbnails."""
    return copies.signatures(Image.open(io.BytesIO(file)).convert("RGB") for file in files)


def thumbnails(images: ImageSet) -> Iterator[bytes]:
    """Yields a JPEG thumbnail of each image that `survey` has read."""
    for index, size in enumerate(np.asarray(images.sizes)):
        yield thumbnail(images.open(index, max(int(size.max()) // THUMBNAIL, 1)))
