"""What a classifier keeps of each labelled photo, so that it never needs the file again."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from fsljax.core.errors import UserError
from fsljax.core.parts import Choice
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.report.predictions import THUMBNAIL, thumbnail


@dataclasses.dataclass(frozen=True, eq=False)
class Photos:
    """Sorted by class and then by content, so that no answer depends on the order of adding them."""

    names: list[str]
    class_names: list[str]  # One for each photo.
    digests: np.ndarray
    features: Float[np.ndarray, "photo view dim"]
    thumbnails: list[bytes]  # JPEG files.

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
        return unit(unit(self.features).sum(1))

    @functools.cached_property
    def class_sums(self) -> Float[np.ndarray, "way dim"]:
        return class_sums(self.units, self.labels)

    def take(self, rows: Int[np.ndarray, " row"]) -> "Photos":
        order = sorted(rows.tolist(), key=lambda i: (self.class_names[i], self.digests[i], self.names[i]))
        names, class_names = ([column[i] for i in order] for column in (self.names, self.class_names))
        thumbnails = [self.thumbnails[i] for i in order]
        return Photos(names, class_names, self.digests[order], self.features[order], thumbnails)

    def joined(self, other: "Photos") -> "Photos":
        return Photos(
            self.names + other.names,
            self.class_names + other.class_names,
            np.concatenate([self.digests, other.digests]),
            np.concatenate([self.features, other.features]),
            self.thumbnails + other.thumbnails,
        ).take(np.arange(len(self) + len(other)))

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {"names": self.names, "class_names": self.class_names}, {
            "digests": self.digests,
            "features": self.features,
            "thumbnails": np.frombuffer(b"".join(self.thumbnails), np.uint8),
            "thumbnail_ends": np.cumsum([len(file) for file in self.thumbnails]),
        }

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        files = [part.tobytes() for part in np.split(arrays["thumbnails"], arrays["thumbnail_ends"][:-1])]
        return cls(header["names"], header["class_names"], arrays["digests"], arrays["features"], files)


class Viewer(Embedder):
    """Notes the boxes that it is asked for, since a view may choose them only after a first look."""

    def __call__(self, images: ImageSet, boxes: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        self._calls.append((boxes, features := super().__call__(images, boxes, *args, **kwargs)))
        return features

    def view(
        self, views: Choice, images: ImageSet
    ) -> tuple[Float[np.ndarray, "image view dim"], Float[np.ndarray, "image view 4"]]:
        """The features, and the box of each: NaN where a feature is not that of one box."""
        self._calls: list[tuple[np.ndarray, np.ndarray]] = []
        features = views(self, images, None)
        if not np.isfinite(features).all():
            raise UserError("The backbone gives NaN or infinite features. Check its weights.")
        found = np.full((*features.shape[:2], 4), np.nan)
        for boxes, answer in self._calls:  # A first look's answer has its heat map after the feature.
            for asked, view in np.ndindex(answer.shape[1], features.shape[1]):
                if np.array_equal(answer[:, asked, : features.shape[2]], features[:, view]):
                    found[:, view] = boxes[:, asked]
        return features, found


def embed_photos(viewer: Viewer, views: Choice, images: ImageSet) -> Photos:
    """`images` has been surveyed. One that is no file is named after its class and content."""
    digests, sizes = np.asarray(images.digests), np.asarray(images.sizes)
    class_names = [images.classes[label] for label in images.labels]
    names = [
        f"{class_name}#{digest >> 32:08x}" if name[0] == "#" and name[1:].isdigit() else name
        for name, class_name, digest in zip(images.names, class_names, digests.tolist(), strict=True)
    ]
    small = [thumbnail(images.open(i, max(int(size.max()) // THUMBNAIL, 1))) for i, size in enumerate(sizes)]
    return Photos(names, class_names, digests, viewer.view(views, images)[0], small)


def unit(x: Float[np.ndarray, "*batch dim"]) -> Float[np.ndarray, "*batch dim"]:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def class_sums(
    x: Float[np.ndarray, "photo dim"], labels: Int[np.ndarray, " photo"]
) -> Float[np.ndarray, "way dim"]:
    """`labels` is sorted and skips no class."""
    return np.add.reduceat(x, np.flatnonzero(np.diff(labels, prepend=-1)), dtype=np.float64)
