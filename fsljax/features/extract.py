"""A backbone and a set of images, as a source of features."""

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
from fsljax.core.parts import Choice
from fsljax.core.progress import progress
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.files import Features
from fsljax.models import Backbone

_SHARD = 32_768  # Views embedded between two chances to stop.


@dataclasses.dataclass(eq=False)
class Extractor:
    backbone: Backbone
    images: ImageSet
    name: str = "the data"
    cache: epath.Path | None = None  # Finished shards wait here, so that an interrupted extraction resumes.

    def __post_init__(self) -> None:
        self.images = survey.survey(self.images)

    @property
    def labels(self) -> Int[np.ndarray, " image"]:
        return self.images.labels

    @property
    def classes(self) -> Sequence[str]:
        return self.images.classes

    @property
    def dim(self) -> int:
        return self.backbone.dim

    @functools.cached_property
    def fingerprint(self) -> str:
        return survey.fingerprint(self.images)

    @functools.cached_property
    def origin(self) -> dict[str, Any]:
        config = self.backbone.config
        return {
            "backbone": config.name,
            "weights": weights.fingerprint(self.backbone),
            "image_size": config.image_size,
            "stored_resolution": np.median(np.asarray(self.images.sizes), axis=0).astype(int).tolist(),
            "data_fingerprint": self.fingerprint,
        }

    def check_views(self, views: Choice) -> None:
        if views.name == "box" and self.images.boxes is None:
            raise UserError(f"The view `box` needs true boxes, but {self.name} has no boxes.csv.")
        if 0 < views["size"] < self.backbone.min_size:
            raise UserError(
                f"This backbone needs a size of {self.backbone.min_size} px, not {views['size']}."
            )

    def extract(
        self, views: Choice, rows: Int[np.ndarray, " row"] | None = None, seed: Sequence[int] = (0, 0)
    ) -> Features:
        """An image's crops depend on `seed` and on its place in the whole set, not on `rows`."""
        rows = np.arange(len(self.images)) if rows is None else rows
        step = max(_SHARD // dict(views.settings).get("count", 1), 1)
        vectors = None
        with progress(f"Embedding {self.name} ({views.name})", len(rows), "images") as advance:
            embed = Embedder(self.backbone, advance)
            for start in range(0, len(rows), step):
                shard = self._shard(embed, views, rows[start : start + step], seed)
                if vectors is None:
                    vectors = np.empty((len(rows), *shard.shape[1:]), np.float32)
                vectors[start : start + step] = shard
        assert vectors is not None
        names = [self.images.names[row] for row in rows.tolist()]
        origin = self.origin | {"views": views.describe()}
        return Features(vectors, self.labels[rows], self.classes, names, self.name, origin)

    def _shard(self, embed: Embedder, views: Choice, rows: np.ndarray, seed: Sequence[int]) -> np.ndarray:
        seeds = np.column_stack([np.broadcast_to(seed, (len(rows), len(seed))), rows])
        if self.cache is None:
            return views(embed, self.images.take(rows), seeds)
        boxes = None if self.images.boxes is None else self.images.boxes[rows].tolist()
        made_from = json.dumps([self.origin, views.describe(), seeds.tolist(), boxes])
        file = self.cache / f"{hashlib.sha256(made_from.encode()).hexdigest()[:24]}.npz"
        if sharding.agree(file.exists()):
            embed.advance(len(rows))
            return storage.read_arrays(file, "feature shard")[1]["vectors"]
        preemption.stop_if_requested()
        vectors = views(embed, self.images.take(rows), seeds)
        if sharding.is_leader():
            storage.write_arrays(file, "feature shard", {}, vectors=vectors)
        return vectors
