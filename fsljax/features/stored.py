"""Features that were made before, as a source that needs no images and no backbone."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from fsljax.core.errors import UserError
from fsljax.data.episodes import Episodes
from fsljax.features.method import Method
from fsljax.features.source import UsedViews
from fsljax.learners import Rows


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """The raw features of labelled images. `FeatureSource` describes the methods that evaluation uses."""

    rows: Rows
    labels: Int[np.ndarray, " image"]
    classes: Sequence[str]
    names: Sequence[str] = ()  # The images' names, where known.
    name: str = "the features"  # What messages call these features.
    # What made the features, where known: `backbone`, `weights` (its fingerprint), `views`, `split`...
    origin: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    digests: np.ndarray | None = None  # A hash of each image's content, where known.
    groups: np.ndarray | None = None  # Equal for near copies of one image, where known.
    backbone = None

    @classmethod
    def of(
        cls,
        vectors: Float[np.ndarray, "image view dim"],
        labels: Int[np.ndarray, " image"],
        classes: Sequence[str],
        **known: Any,
    ) -> "Features":
        """Builds features from the vector of each view alone. `known` gives any of the other fields."""
        if vectors.ndim != 3 or 0 in vectors.shape or labels.shape != vectors.shape[:1]:
            raise UserError(
                f"{known.get('name', cls.name)}: expected features [image, view, dim] and one label for each "
                f"image, but the shapes are {vectors.shape} and {labels.shape}."
            )
        with np.errstate(invalid="ignore"):  # Values that are not finite are reported below.
            return cls(Rows.of(np.asarray(vectors, np.float32)), labels, classes, **known)

    def __post_init__(self) -> None:
        bad = np.flatnonzero(~np.isfinite(self.vectors.sum((1, 2), np.float32)))
        if len(bad):
            first = self.names[bad[0]] if len(self.names) else f"row {bad[0]}"
            raise UserError(
                f"{self.name}: NaN or infinite features in {len(bad)} of the images, first in {first}. "
                "Check the backbone's weights, and extract them again."
            )

    @property
    def vectors(self) -> Float[np.ndarray, "image view dim"]:
        return np.asarray(self.rows.views)

    @property
    def dim(self) -> int:
        return self.vectors.shape[-1]

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.vectors).data)
        digest.update(self.labels.astype("<i4").tobytes())
        return digest.hexdigest()[:16]

    @functools.cached_property
    def copies(self) -> np.ndarray:
        """A value for each image, which is equal for exact copies of one image.

        It is the image's digest if that is recorded, and otherwise a hash of the feature of its first view.
        """
        if self.digests is not None:
            return self.digests
        bits = np.ascontiguousarray(self.vectors[:, 0], np.float32).view(np.uint32)
        return np.einsum(
            "id,d->i", bits, np.random.default_rng(0).integers(2**63, size=self.dim, dtype=np.uint64)
        )

    @property
    def views(self) -> dict[str, Any]:
        return dict(self.origin.get("views", {"name": "stored", "count": self.vectors.shape[1]}))

    def narrowed(self, asked: Mapping[str, Any]) -> "Features":
        """Returns only the views that a method asks for. Raises `UserError` if they are not stored.

        A request for fewer crops gets the first ones, which are those that drawing fewer would have given.
        """
        count = self.vectors.shape[1]
        stored = {**self.origin.get("views", {"name": "crops" if count > 1 else "center", "count": count})}
        # The readouts are means over all of the views, so they cannot be narrowed.
        fewer = asked.get("count", count) < count and not self.rows.readouts
        if fewer:
            stored["count"] = asked["count"]
        if stored.get("size") == 0:  # A size of 0 means the backbone's own.
            stored["size"] = self.origin["image_size"]
        if any(stored.get(k, v) != v for k, v in asked.items() if (k, v) != ("size", 0)):
            held, wanted = (
                ":".join([views["name"], *(f"{k}={views[k]}" for k in asked if k != "name" and k in views)])
                for views in (stored, asked)
            )
            raise UserError(
                f"{self.name} holds the views `{held}`, {count} an image, not `{wanted}`. "
                f"Extract those with `fsljax features --views {wanted}`."
            )
        if not fewer:
            return self
        origin = {**self.origin, "views": self.views | {"count": asked["count"]}}
        first = slice(asked["count"])
        rows = Rows.of(self.vectors[:, first], self.rows.boxes[:, first], pixels=self.rows.pixels)
        return dataclasses.replace(self, rows=rows, origin=origin)

    def check(self, method: Method) -> None:
        readouts = self.narrowed(method.asked_views).rows.readouts
        if method.needs.pixels or (method.needs.readouts and not readouts):
            raise UserError(
                f"The method {method.text} needs more of the backbone than {self.name} holds. "
                "Give the images and a --backbone."
            )

    def for_episodes(
        self, methods: Sequence[Method], drawn: Sequence[Episodes], seed: Sequence[int]
    ) -> Iterator[tuple[Method, "Features", Episodes]]:
        for method in methods:
            features = self.narrowed(method.asked_views)
            yield from ((method, features, episodes) for episodes in drawn)

    def views_used(self, method: Method) -> UsedViews:
        return UsedViews(self.narrowed(method.asked_views).views, self.origin.get("precision"))

    def as_bank(self) -> "Features":
        return self

    def take(self, rows: Int[np.ndarray, " row"], name: str) -> "Features":
        present, labels = np.unique(self.labels[rows], return_inverse=True)
        return Features(
            rows=self.rows[rows],
            labels=labels,
            classes=[self.classes[label] for label in present],
            names=[self.names[row] for row in rows] if len(self.names) else (),
            name=name,
            origin={key: value for key, value in self.origin.items() if key != "data_fingerprint"},
            digests=None if self.digests is None else self.digests[rows],
            groups=None if self.groups is None else self.groups[rows],
        )

    def ignoring_near_copies(self) -> "Features":
        return dataclasses.replace(self, groups=None)

    def cached_in(self, folder: epath.Path) -> "Features":
        return self
