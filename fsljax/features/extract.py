"""Extracts the features of a set of images with a backbone."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Int

from fsljax import weights
from fsljax.core import preemption
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.core.registry import code_fingerprint
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import Episodes
from fsljax.features.embed import Embedder
from fsljax.features.method import Method
from fsljax.features.shards import ShardCache, hash_of
from fsljax.features.source import UsedViews
from fsljax.features.stored import Features
from fsljax.features.views import FEATURES_ONLY, Center, Views
from fsljax.learners import Needs, Rows
from fsljax.models import Backbone
from fsljax.models.precision import Precision

_SHARD = 32_768  # About this many views make a shard. Work is cached, and can stop, between two shards.


@dataclasses.dataclass(eq=False)
class Extractor:
    """A source of features that embeds its images on demand. `FeatureSource` describes its methods."""

    backbone: Backbone
    images: ImageSet
    name: str = "the data"  # What messages call these images.
    cache: epath.Path | None = None  # A folder for finished shards, from which interrupted work resumes.
    precision: Precision = "auto"  # "auto" is bfloat16 on an accelerator, and float32 on a CPU.

    def __post_init__(self) -> None:
        self.images = survey.survey(self.images)

    @property
    def labels(self) -> Int[np.ndarray, " image"]:
        return self.images.labels

    @property
    def classes(self) -> Sequence[str]:
        return self.images.classes

    @property
    def names(self) -> Sequence[str]:
        return self.images.names

    @property
    def digests(self) -> np.ndarray:
        return np.asarray(self.images.digests)

    @property
    def copies(self) -> np.ndarray:
        return self.digests

    @property
    def groups(self) -> np.ndarray:
        return self.images.groups

    @property
    def dim(self) -> int:
        return self.backbone.dim

    @functools.cached_property
    def fingerprint(self) -> str:
        return survey.fingerprint(self.images)

    @functools.cached_property
    def origin(self) -> dict[str, Any]:
        """A description of the backbone, the preprocessing and the images, which is stored with features."""
        config = self.backbone.config
        preprocessing = {n: getattr(config, n) for n in ("crop_fraction", "squash", "interpolation")}
        if config.crop_rounding != "none":  # The default is left out, so that stored records stay equal.
            preprocessing["crop_rounding"] = config.crop_rounding
        return {
            "backbone": config.name,
            "weights": weights.fingerprint(self.backbone),
            "image_size": config.image_size,
            "preprocessing": preprocessing,
            "stored_resolution": np.median(np.asarray(self.images.sizes), axis=0).astype(int).tolist(),
            "data_fingerprint": self.fingerprint,
        }

    def check(self, method: Method) -> None:
        """Raises `UserError` if the views need true boxes that are missing, or an impossible input size."""
        views = method.views
        if views.true_boxes and self.images.boxes is None:
            raise UserError(f"The view `{views.name}` needs true boxes, but {self.name} has no boxes.csv.")
        self.backbone.check_size(views.size or self.backbone.config.image_size)

    def for_episodes(
        self, methods: Sequence[Method], drawn: Sequence[Episodes], seed: Sequence[int]
    ) -> Iterator[tuple[Method, Features, Episodes]]:
        """Embeds each kind of view once, and only for the images that the episodes use."""
        rows = functools.reduce(np.union1d, (episodes.used() for episodes in drawn))
        drawn = [episodes.among(rows) for episodes in drawn]
        for views in dict.fromkeys(method.views for method in methods):
            sharing = [method for method in methods if method.views == views]
            needs = functools.reduce(operator.or_, (method.needs for method in sharing))
            features = self.extract(views, rows, seed, needs)
            yield from ((method, features, episodes) for method in sharing for episodes in drawn)

    def views_used(self, method: Method) -> UsedViews:
        views, precision = method.views.at(self.precision, self.backbone)
        return UsedViews(
            views.describe() | {"size": views.size or self.backbone.config.image_size}, precision
        )

    def as_bank(self) -> Features:
        return self.extract(Center(), np.arange(len(self.images)))

    def take(self, rows: Int[np.ndarray, " row"], name: str) -> "Extractor":
        return dataclasses.replace(self, images=self.images.take(rows), name=name)

    def ignoring_near_copies(self) -> "Extractor":
        return dataclasses.replace(self, images=self.images.ignoring_near_copies())

    def cached_in(self, folder: epath.Path) -> "Extractor":
        return dataclasses.replace(self, cache=folder)

    def extract(
        self,
        views: Views,
        rows: Int[np.ndarray, " row"] | None = None,
        seed: Sequence[int] = (0, 0),
        needs: Needs = FEATURES_ONLY,
    ) -> Features:
        """Embeds `views` of the images at `rows`, or of all images, with any extras that `needs` asks for.

        An image's random crops depend on `seed` and on its index in the whole set, and not on which other
        rows are extracted. Without `rows`, the features record the groups of near copies, so that evaluating
        them gives the same episodes as evaluating the images.
        """
        groups = self.groups if rows is None else None
        rows = np.arange(len(self.images)) if rows is None else rows
        views, dtype = views.at(self.precision, self.backbone)
        step = max(_SHARD // views.count, 1)  # The number of images in a shard.
        arrays: dict[str, np.ndarray] = {}
        with progress(f"Embedding {self.name} ({views.name})", len(rows), "images") as advance:
            embed = views.embedder(Embedder(self.backbone, advance), self.images, dtype)
            for start in range(0, len(rows), step):
                for name, part in self._shard(embed, views, needs, rows[start : start + step], seed).items():
                    if name not in arrays:
                        arrays[name] = np.empty((len(rows), *part.shape[1:]), part.dtype)
                    arrays[name][start : start + step] = part
        return Features(
            rows=Rows.from_arrays(arrays),
            labels=self.labels[rows],
            classes=self.classes,
            names=[self.names[row] for row in rows.tolist()],
            name=self.name,
            origin=self.origin | {"views": views.describe(), "precision": dtype},
            digests=self.digests[rows],
            groups=groups,
        )

    def _shard(
        self, embed: Embedder, views: Views, needs: Needs, rows: np.ndarray, seed: Sequence[int]
    ) -> dict[str, np.ndarray]:
        """Returns the named arrays of the images at `rows`, from the cache if it has them."""
        seeds = np.column_stack([np.broadcast_to(seed, (len(rows), len(seed))), rows])
        if self.cache is None:
            return views(embed, self.images.take(rows), seeds, needs).arrays()
        boxes = None if self.images.boxes is None else self.images.boxes[rows].tolist()
        asked = views.describe(), code_fingerprint(views), needs.readouts, needs.pixels
        inputs = [self.origin, self.backbone.trained_size, self.images.scale, asked, seeds.tolist(), boxes]
        if embed.backbone.dtype != "float32":
            inputs.append(embed.backbone.dtype)
        shards, name = ShardCache(self.cache, "feature shard"), hash_of(inputs)[:24]
        if arrays := shards.read(name):
            embed.advance(len(rows))
            return arrays
        preemption.stop_if_requested()
        arrays = views(embed, self.images.take(rows), seeds, needs).arrays()
        shards.write(name, arrays)
        return arrays
