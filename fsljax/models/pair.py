"""Two backbones that look at the same pixels, for a classifier that learns from both."""

import dataclasses
import functools
from collections.abc import Callable

from jaxtyping import Array

from fsljax.core.errors import UserError
from fsljax.models.backbone import Backbone, FeatureBatch, Pixels
from fsljax.models.layers import TrainContext
from fsljax.models.precision import computing_in

ReadoutFunction = Callable[[Backbone, Pixels], tuple[Array, ...]]


class BackbonePair(Backbone):
    """A main backbone and a companion, for inference only.

    The input size and the output feature are the main backbone's. The companion takes part only through
    readouts that are marked with `of_each_backbone`.
    """

    def __init__(self, main: Backbone, companion: Backbone):
        name = f"{main.config.name}+{companion.config.name}"
        super().__init__(dataclasses.replace(main.config, name=name, pooling="mean", learner_weights=()))
        self.main, self.companion = main, companion
        self.min_size = max(main.min_size, companion.min_size)
        self.check_size(self.config.image_size)

    def __call__(self, pixels: Pixels, train: TrainContext | None = None) -> FeatureBatch:
        return computing_in(self.dtype, self.main)(pixels, train)

    @property
    def dim(self) -> int:
        return self.main.dim


def of_each_backbone(readout: ReadoutFunction) -> ReadoutFunction:
    """Extends a readout to a `BackbonePair`: the first half of the result is then the companion's."""

    @functools.wraps(readout)
    def read(backbone: Backbone, pixels: Pixels) -> tuple[Array, ...]:
        if not isinstance(backbone, BackbonePair):
            return readout(backbone, pixels)
        first, second = (
            readout(computing_in(backbone.dtype, each), pixels)
            for each in (backbone.companion, backbone.main)
        )
        if len(first) != len(second):
            raise UserError(
                f"The two backbones of {backbone.config.name} have different numbers of feature maps. "
                "Pair two that have at least four stages each, or use one alone."
            )
        return *first, *second

    return read
