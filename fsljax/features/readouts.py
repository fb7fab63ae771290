"""Says what the backbone gives for each box: its feature, or its readouts under some window."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.features.colour import colour_histogram
from fsljax.features.window import Window, centroid, is_grid, object_window, window_on
from fsljax.models import Backbone
from fsljax.models.pair import of_each_backbone
from fsljax.models.readouts import Readouts
from fsljax.models.zooms import ImageBatch, over_zooms, zooms_towards

_ROUNDING = 1e-3  # Correlations that differ by no more than this are taken to differ by rounding alone.


@dataclasses.dataclass(frozen=True)
class ReadoutSpec:
    """A `Readout` for the embedder, which returns a tuple of arrays with the output feature last.

    It is a frozen dataclass so that equal instances share one compiled program.
    """

    readouts: bool  # Whether the summaries of intermediate layers come before the feature.
    zoomed: bool  # Whether the results are averaged over rotated zooms.

    def __call__(self, backbone: Backbone, pixels: ImageBatch) -> tuple[Array, ...]:
        def read(batch: ImageBatch) -> Readouts:
            return backbone.named_readouts(batch) if self.readouts else Readouts.of([], backbone(batch))

        if not self.zoomed:
            return read(pixels).flat()
        return pooled_over_turns(over_zooms(read, pixels, pixels.shape[1], turned=True))


@of_each_backbone
def focused_readouts(backbone: Backbone, pixels: ImageBatch) -> tuple[Float[Array, "batch _"], ...]:
    """Returns the summaries of the maps where the object is, its colour histogram, and the output feature."""
    readouts, window = _under_window(backbone, pixels)
    *summaries, feature = readouts.flat()
    return *summaries, colour_histogram(pixels, window), feature


@of_each_backbone
def focused_zooms(backbone: Backbone, pixels: ImageBatch) -> tuple[Float[Array, "batch _"], ...]:
    """Returns `focused_readouts` pooled over the whole image and two rotated zooms towards its object."""
    upright, window = _under_window(backbone, pixels)
    closer = jax.lax.map(
        lambda zoom: _under_window(backbone, zoom)[0], zooms_towards(pixels, centroid(window))
    )
    zooms = jax.tree.map(lambda first, others: jnp.concatenate([first[None], others]), upright, closer)
    *summaries, feature = pooled_over_turns(zooms)
    return *summaries, colour_histogram(pixels, window), feature


def _under_window(backbone: Backbone, pixels: ImageBatch) -> tuple[Readouts, Window]:
    """Finds the object's window, and returns the readouts under it, and the window."""
    maps, feature = backbone.maps_and_feature(pixels)
    window = object_window([x for x in maps if is_grid(x)], len(pixels))
    windows = [window_on(window, x.shape[1:3]) if is_grid(x) else None for x in maps]
    return Readouts.of(maps, feature, windows), window


def pooled_over_turns(zooms: Readouts) -> tuple[Float[Array, "batch _"], ...]:
    """Averages the readouts over an image's rotated zooms, and adds readouts that keep its orientation.

    The first axis of each array runs over the zooms of `over_zooms`, of which the first is upright and the
    others are rotated.

    An average over rotations can hardly tell a left arrow from a right one, but each zoom's deviation from
    that average can. The result therefore begins with those deviations, for the correlations of the two
    deepest maps. A learner can weight them by how much its classes differ there. The averaged summaries
    follow, and the averaged output feature comes last.
    """
    deviations = [jnp.concatenate(list(x - x.mean(0)), 1) for x in zooms.correlations[-2:]]
    # The zooms of a blank image differ only by rounding, and a learner would scale that noise to unit length.
    deviations = [x * (abs(x).max(1, keepdims=True) > _ROUNDING) for x in deviations]
    averaged = jax.tree.map(lambda x: x.mean(0), zooms)
    # This gives the upright one of three zooms a weight of 2/3. Pretrained features are not rotation
    # invariant, and at one shot the output feature decides almost alone.
    feature = (zooms.feature[0] + averaged.feature) / 2
    return *deviations, *averaged._replace(feature=feature).flat()
