"""What is kept of a backbone's maps, for learners that read several layers."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

T = TypeVar("T")

_SPREAD = 0.2  # The window's standard deviation, as a share of the side.
_NEIGHBOURS = 2  # Channels lie in no special order, so these are a sample of all pairs.
_EPSILON = 1e-6
_ROUNDING = 1e-3  # Of a correlation.


def evenly_spaced(items: Sequence[T], count: int = 4) -> list[T]:
    """Up to `count` of `items`, ending with the last."""
    ends = sorted({-(-len(items) * n // count) for n in range(1, count + 1)})
    return [items[end - 1] for end in ends if end]


def summaries(maps: Sequence[Float[Array, "batch *place channel"]]) -> list[Float[Array, "batch _"]]:
    """Of each map, the mean of its channels and then their correlations."""
    return [summary(x.astype(jnp.float32)) for x in maps for summary in (_means, correlations)]


def pooled_over_turns(
    looks: Sequence[Float[Array, "look batch _"]],
) -> tuple[Float[Array, "batch _"], ...]:
    """Of the readouts of an upright look and turned ones: what their means lose, then the means.

    A mean hardly tells a left arrow from a right one. How each look's correlations depart from it does,
    so those of the two deepest maps are kept, for a learner to weigh by how much its classes differ there.
    """
    *early, feature = looks
    directions = [jnp.concatenate(list(x - x.mean(0)), 1) for x in early[1::2][-2:]]
    # A blank picture's looks differ by rounding alone, which a learner would scale to unit length.
    directions = [x * (abs(x).max(1, keepdims=True) > _ROUNDING) for x in directions]
    # The feature knows everyday things best upright, and with one photo a class it decides nearly alone.
    return *directions, *(x.mean(0) for x in early), (feature[0] + feature.mean(0)) / 2


def _means(x: Float[Array, "batch *place channel"]) -> Float[Array, "batch channel"]:
    return x.mean(range(1, x.ndim - 1))


def correlations(x: Float[Array, "batch *place channel"]) -> Float[Array, "batch pair"]:
    """Of each channel with the next few, under a Gaussian window on the middle, where most subjects are.

    A mean says what is there, and these say what is found together, as in bilinear pooling (Lin et al. 2015).
    """
    offsets = np.meshgrid(*((np.arange(side) + 0.5) / side - 0.5 for side in x.shape[1:-1]), indexing="ij")
    window = np.exp(-np.square(offsets).sum(0) / 2 / _SPREAD**2).reshape(-1, 1)
    window = (window / window.sum()).astype(np.float32)
    x = x.reshape(len(x), -1, x.shape[-1])
    x = x - x[:, :1]  # A channel that never varies is then zero, and not rounding noise.
    x = x - (window * x).sum(1, keepdims=True)
    x = x * jax.lax.rsqrt((window * x * x).sum(1, keepdims=True) + _EPSILON)
    pairs = [(window * x * jnp.roll(x, -step, 2)).sum(1) for step in range(1, _NEIGHBOURS + 1)]
    return jnp.concatenate(pairs, 1)
