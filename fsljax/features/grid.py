"""The views of DeepEMD-Grid (Zhang et al. 2020), which are the overlapping cells of two grids."""

from typing import Annotated

import numpy as np

from fsljax.core.registry import register
from fsljax.core.settings import Between
from fsljax.data.crops import grid_boxes
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.views import Seeds, Size, ViewBoxes, Views


@register("grid")
class Grid(Views):
    """Embeds the cells of a coarse and a fine grid, each enlarged about its centre."""

    coarse: Annotated[int, Between(1, 16)] = 2  # The number of cells along a side of the first grid.
    fine: Annotated[int, Between(0, 16)] = 3  # The same for the second grid, which 0 leaves out.
    enlarge: Annotated[float, Between(1)] = 2.0  # Both sides of each cell are scaled by this factor.
    size: Size = 0

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.coarse**2 + self.fine**2

    def smallest_area(self) -> float:
        return 1 / max(self.coarse, self.fine) ** 2

    def boxes(self, embed: Embedder, images: ImageSet, seeds: Seeds) -> ViewBoxes:
        return grid_boxes((self.coarse, self.fine), np.full((len(images), 2), self.enlarge))
