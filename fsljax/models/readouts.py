"""Readouts: summaries of a backbone's intermediate feature maps, for learners that use several layers.

A feature map is too large to keep for each image, and its size depends on the input's. Each of up to four
maps is therefore reduced to two vectors: the spatial means of its channels, and correlations between its
channels. `Backbone.readouts` returns these from the shallowest map to the deepest, and then the backbone's
output feature:

`(means 1, correlations 1, ..., means 4, correlations 4, feature)`

`pooled_over_turns` relies on this order, and `learners/adapt.py` relies on the feature being last.
"""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

T = TypeVar("T")

_SPREAD = 0.2  # The standard deviation of the Gaussian window, as a share of the map's side.
# Each channel is correlated with this many of the following ones. Channels lie in no special order, so these
# pairs are a sample of all pairs.
_NEIGHBOURS = 2
_EPSILON = 1e-6
_ROUNDING = 1e-3  # Correlations that differ by no more than this are taken to differ by rounding alone.


def evenly_spaced(items: Sequence[T], count: int = 4) -> list[T]:
    """Returns up to `count` evenly spaced items, ending with the last."""
    ends = sorted({-(-len(items) * n // count) for n in range(1, count + 1)})
    return [items[end - 1] for end in ends if end]


def summaries(maps: Sequence[Float[Array, "batch *place channel"]]) -> list[Float[Array, "batch _"]]:
    """Returns two vectors for each map in turn: its channels' spatial means, and their `correlations`."""
    return [summary(x.astype(jnp.float32)) for x in maps for summary in (_means, correlations)]


def pooled_over_turns(
    looks: Sequence[Float[Array, "zoom batch _"]],
) -> tuple[Float[Array, "batch _"], ...]:
    """Averages the readouts over an image's rotated zooms, and adds readouts that keep its orientation.

    `looks` has one array for each readout. Its first axis runs over the zooms of `zooms.over_zooms`, of which
    the first is upright and the others are rotated.

    An average over rotations can hardly tell a left arrow from a right one, but each zoom's deviation from
    that average can. The result therefore begins with those deviations, for the correlations of the two
    deepest maps. A learner can weight them by how much its classes differ there. The averaged summaries
    follow, and the averaged output feature comes last.
    """
    *map_summaries, feature = looks
    map_correlations = map_summaries[1::2]  # `summaries` alternates means and correlations.
    deepest_correlations = map_correlations[-2:]
    deviations = [jnp.concatenate(list(x - x.mean(0)), 1) for x in deepest_correlations]
    # The zooms of a blank image differ only by rounding, and a learner would scale that noise to unit length.
    deviations = [x * (abs(x).max(1, keepdims=True) > _ROUNDING) for x in deviations]
    mean_summaries = [x.mean(0) for x in map_summaries]
    # This gives the upright one of three zooms a weight of 2/3. Pretrained features are not rotation
    # invariant, and at one shot the output feature decides almost alone.
    mean_feature = (feature[0] + feature.mean(0)) / 2
    return *deviations, *mean_summaries, mean_feature


def _means(x: Float[Array, "batch *place channel"]) -> Float[Array, "batch channel"]:
    return x.mean(range(1, x.ndim - 1))


def correlations(x: Float[Array, "batch *place channel"]) -> Float[Array, "batch pair"]:
    """Returns the correlation, over the map's positions, of each channel with each of the next two channels.

    A channel's mean says whether a pattern is present. A correlation says whether two patterns occur in the
    same places, as in bilinear pooling (Lin et al. 2015). The positions are weighted by a Gaussian window on
    the middle of the map, where most subjects are.
    """
    offsets = np.meshgrid(*((np.arange(side) + 0.5) / side - 0.5 for side in x.shape[1:-1]), indexing="ij")
    window = np.exp(-np.square(offsets).sum(0) / 2 / _SPREAD**2).reshape(-1, 1)
    window = (window / window.sum()).astype(np.float32)
    x = x.reshape(len(x), -1, x.shape[-1])
    x = x - x[:, :1]  # A constant channel is then exactly zero, and not rounding noise.
    # Standardise each channel under the window, so that the mean of a product is a correlation.
    x = x - (window * x).sum(1, keepdims=True)
    x = x * jax.lax.rsqrt((window * x * x).sum(1, keepdims=True) + _EPSILON)
    pairs = [(window * x * jnp.roll(x, -step, 2)).sum(1) for step in range(1, _NEIGHBOURS + 1)]
    return jnp.concatenate(pairs, 1)
