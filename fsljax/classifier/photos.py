"""What a classifier keeps of each labelled photo, so that it never needs the file again."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from fsljax.core.errors import UserError
from fsljax.data.dataset import ImageSet
from fsljax.evaluation.method import Method
from fsljax.features.embed import Embedder
from fsljax.learners import Rows
from fsljax.methods.sphere import unit
from fsljax.report.predictions import THUMBNAIL, thumbnail


@dataclasses.dataclass(frozen=True, eq=False)
class Photos:
    """Sorted by class and then by content, so that no answer depends on the order of adding them."""

    names: list[str]
    class_names: list[str]  # One for each photo.
    digests: np.ndarray
    rows: Rows
    thumbnails: list[bytes]  # JPEG files.
    pixel_scale: dict[str, Any] = dataclasses.field(default_factory=dict)  # Queries are read at it too.

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def classes(self) -> list[str]:
        return sorted(set(self.class_names))

    @functools.cached_property
    def labels(self) -> Int[np.ndarray, " photo"]:
        number = {name: label for label, name in enumerate(self.classes)}
        return np.array([number[name] for name in self.class_names], int)

    @functools.cached_property
    def units(self) -> Float[np.ndarray, "photo dim"]:
        return unit(np.asarray(self.rows.features))

    @functools.cached_property
    def class_sums(self) -> Float[np.ndarray, "way dim"]:
        return np.add.reduceat(self.units, np.flatnonzero(np.diff(self.labels, prepend=-1)), dtype=np.float64)

    def take(self, rows: Int[np.ndarray, " row"]) -> "Photos":
        order = sorted(rows.tolist(), key=lambda i: (self.class_names[i], self.digests[i], self.names[i]))
        names, class_names = ([column[i] for i in order] for column in (self.names, self.class_names))
        thumbnails = [self.thumbnails[i] for i in order]
        return Photos(names, class_names, self.digests[order], self.rows[order], thumbnails, self.pixel_scale)

    def joined(self, newer: "Photos") -> "Photos":
        return Photos(
            self.names + newer.names,
            self.class_names + newer.class_names,
            np.concatenate([self.digests, newer.digests]),
            self.rows.joined(newer.rows),
            self.thumbnails + newer.thumbnails,
            newer.pixel_scale,
        ).take(np.arange(len(self) + len(newer)))


def embed_rows(embed: Embedder, method: Method, images: ImageSet) -> Rows:
    rows = method.views(embed, images, None, method.needs)
    if not np.isfinite(rows.views).all():
        raise UserError("The backbone gives NaN or infinite features. Check its weights.")
    return rows


def embed_photos(embed: Embedder, method: Method, images: ImageSet) -> Photos:
    """`images` has been surveyed. One that is no file is named after its class and content."""
    digests = np.asarray(images.digests)
    class_names = [images.classes[label] for label in images.labels]
    names = [
        f"{class_name}#{digest >> 32:08x}" if name[0] == "#" and name[1:].isdigit() else name
        for name, class_name, digest in zip(images.names, class_names, digests.tolist(), strict=True)
    ]
    small = list(thumbnails(images))
    photos = Photos(
        names, class_names, digests, embed_rows(embed, method, images), small, dict(images.scale or {})
    )
    return photos.take(np.arange(len(photos)))


def thumbnails(images: ImageSet) -> Iterator[bytes]:
    for index, size in enumerate(np.asarray(images.sizes)):
        yield thumbnail(images.open(index, max(int(size.max()) // THUMBNAIL, 1)))
