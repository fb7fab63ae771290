"""The patches of DeepEMD-Grid (Zhang et al. 2020)."""

from typing import Annotated

import numpy as np

from fsljax.core.registry import register
from fsljax.core.settings import Between
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.views import Seeds, Size, ViewBoxes, Views


@register("grid")
class Grid(Views):
    """The cells of a coarse and a fine grid, each enlarged about its centre."""

    coarse: Annotated[int, Between(1, 16)] = 2  # Cells along a side.
    fine: Annotated[int, Between(0, 16)] = 3  # With 0, there is one grid.
    enlarge: Annotated[float, Between(1)] = 2.0
    size: Size = 0

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.coarse**2 + self.fine**2

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        cells = np.array([(x, y, n) for n in (self.coarse, self.fine) for y, x in np.ndindex(n, n)])
        corners = [cells[:, :2] + 0.5 + side * self.enlarge / 2 for side in (-1, 1)]
        boxes = (np.concatenate(corners, 1) / cells[:, 2:]).clip(0, 1)
        return np.tile(boxes.astype(np.float32), (len(images), 1, 1))
