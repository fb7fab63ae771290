"""Extracts the features of a set of images with a backbone."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Int

from fsljax import weights
from fsljax.core import preemption, sharding, storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.core.registry import code_fingerprint
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.files import Features
from fsljax.features.views import FEATURES_ONLY, Views
from fsljax.learners import Needs
from fsljax.models import Backbone
from fsljax.models.precision import Precision

_SHARD = 32_768  # About this many views make a shard. Work is cached, and can stop, between two shards.


@dataclasses.dataclass(eq=False)
class Extractor:
    """A source of features that embeds its images on demand.

    It describes its images with the same attributes as `Features`, the source that holds stored features.
    """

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
    def digests(self) -> np.ndarray | None:
        return self.images.digests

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
        return {
            "backbone": config.name,
            "weights": weights.fingerprint(self.backbone),
            "image_size": config.image_size,
            "preprocessing": {n: getattr(config, n) for n in ("crop_fraction", "squash", "interpolation")},
            "stored_resolution": np.median(np.asarray(self.images.sizes), axis=0).astype(int).tolist(),
            "data_fingerprint": self.fingerprint,
        }

    def check_views(self, views: Views) -> None:
        """Raises `UserError` if `views` needs true boxes that are missing, or an impossible input size."""
        if views.true_boxes and self.images.boxes is None:
            raise UserError(f"The view `{views.name}` needs true boxes, but {self.name} has no boxes.csv.")
        self.backbone.check_size(views.size or self.backbone.config.image_size)

    def extract(
        self,
        views: Views,
        rows: Int[np.ndarray, " row"] | None = None,
        seed: Sequence[int] = (0, 0),
        needs: Needs = FEATURES_ONLY,
    ) -> Features:
        """Embeds `views` of the images at `rows`, or of all images, with any extras that `needs` asks for.

        An image's random crops depend on `seed` and on its index in the whole set, and not on which other
        rows are extracted.
        """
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
            vectors=arrays.pop("vectors"),
            labels=self.labels[rows],
            classes=self.classes,
            names=[self.names[row] for row in rows.tolist()],
            name=self.name,
            origin=self.origin | {"views": views.describe(), "precision": dtype},
            digests=np.asarray(self.digests)[rows],
            more=arrays,
        )

    def _shard(
        self, embed: Embedder, views: Views, needs: Needs, rows: np.ndarray, seed: Sequence[int]
    ) -> dict[str, np.ndarray]:
        """Returns the named arrays of the images at `rows`, from the cache if it has them."""
        seeds = np.column_stack([np.broadcast_to(seed, (len(rows), len(seed))), rows])
        if self.cache is None:
            return views(embed, self.images.take(rows), seeds, needs).arrays()
        # A cached shard is named by a hash of its inputs, so that only the same extraction reuses it.
        boxes = None if self.images.boxes is None else self.images.boxes[rows].tolist()
        asked = views.describe(), code_fingerprint(views), needs.readouts, needs.pixels
        inputs = [self.origin, self.backbone.trained_size, self.images.scale, asked, seeds.tolist(), boxes]
        if embed.backbone.dtype != "float32":
            inputs.append(embed.backbone.dtype)
        made_from = json.dumps(inputs)
        file = self.cache / f"{hashlib.sha256(made_from.encode()).hexdigest()[:24]}.npz"
        if sharding.broadcast_from_leader(storage.exists(file)):
            embed.advance(len(rows))
            return storage.read_arrays(file, "feature shard")[1]
        preemption.stop_if_requested()
        arrays = views(embed, self.images.take(rows), seeds, needs).arrays()
        if sharding.is_leader():
            storage.write_arrays(file, "feature shard", {}, **arrays)
        return arrays


Source = Features | Extractor
