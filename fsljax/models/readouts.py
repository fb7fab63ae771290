"""Readouts: summaries of a backbone's intermediate feature maps, for learners that use several layers.

A feature map is too large to keep for each image, and its size depends on the input's. Each of up to four
maps is therefore reduced to two vectors: the spatial means of its channels, and correlations between its
channels.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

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


def evenly_spaced(items: Sequence[T], count: int = 4) -> list[T]:
    """Returns up to `count` evenly spaced items, ending with the last."""
    ends = sorted({-(-len(items) * n // count) for n in range(1, count + 1)})
    return [items[end - 1] for end in ends if end]


class Readouts(NamedTuple):
    """The summaries of a batch's intermediate maps, from the shallowest map on, and its output feature."""

    means: tuple[Float[Array, "*batch _"], ...]
    correlations: tuple[Float[Array, "*batch _"], ...]
    feature: Float[Array, "*batch dim"]

    @classmethod
    def of(
        cls,
        maps: Sequence[Float[Array, "batch ... _"]],
        feature: Array,
        windows: Sequence[Float[Array, "batch ..."] | None] = (),
    ) -> "Readouts":
        """Summarises each of the maps, under its window if it has one. A window sums to 1 for each image."""
        pairs = list(itertools.zip_longest((x.astype(jnp.float32) for x in maps), windows))
        return cls(
            means=tuple(_means(x, window) for x, window in pairs),
            correlations=tuple(correlations(x, window) for x, window in pairs),
            feature=feature,
        )

    def flat(self) -> tuple[Float[Array, "*batch _"], ...]:
        """Returns each map's means and correlations in turn, and then the feature, as learners get them."""
        pairs = zip(self.means, self.correlations, strict=True)
        return *itertools.chain.from_iterable(pairs), self.feature


def _means(
    x: Float[Array, "batch *place channel"], window: Float[Array, "batch *place"] | None
) -> Float[Array, "batch channel"]:
    places = tuple(range(1, x.ndim - 1))
    return x.mean(places) if window is None else (window[..., None] * x).sum(places)


def correlations(
    x: Float[Array, "batch *place channel"], window: Float[Array, "batch *place"] | None = None
) -> Float[Array, "batch pair"]:
    """Returns the correlation, over the map's positions, of each channel with each of the next two channels.

    A channel's mean says whether a pattern is present. A correlation says whether two patterns occur in the
    same places, as in bilinear pooling (Lin et al. 2015). The positions are weighted by `window`, which sums
    to 1 for each image. The default is a Gaussian on the middle of the map, where most subjects are.
    """
    weights = _centre_weights(x.shape[1:-1]) if window is None else window.reshape(len(x), -1, 1)
    x = x.reshape(len(x), -1, x.shape[-1])
    x = x - x[:, :1]  # A constant channel is then exactly zero, and not rounding noise.
    # Standardise each channel under the window, so that the mean of a product is a correlation.
    x = x - (weights * x).sum(1, keepdims=True)
    x = x * jax.lax.rsqrt((weights * x * x).sum(1, keepdims=True) + _EPSILON)
    pairs = [(weights * x * jnp.roll(x, -step, 2)).sum(1) for step in range(1, _NEIGHBOURS + 1)]
    return jnp.concatenate(pairs, 1)


def _centre_weights(shape: Sequence[int]) -> Float[np.ndarray, "place 1"]:
    offsets = np.meshgrid(*((np.arange(side) + 0.5) / side - 0.5 for side in shape), indexing="ij")
    weights = np.exp(-np.square(offsets).sum(0) / 2 / _SPREAD**2).reshape(-1, 1)
    return (weights / weights.sum()).astype(np.float32)
