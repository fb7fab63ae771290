"""Classifiers that compare a query with each class's mean.

`mask` marks the real images. Padding may hold anything, and a class with no real image scores -inf.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from fsljax.methods.sphere import HIGHEST, inverse_norm, normalize


def prototype_scores(
    support: Float[ArrayLike, "way shot dim"],
    query: Float[ArrayLike, "query dim"],
    *,
    mask: Bool[ArrayLike, "way shot"] | None = None,
) -> Float[Array, "query way"]:
    """Returns the cosine between each query and the mean of each class's unit features."""
    unit, real = unit_support(support, mask)
    return jnp.where(real.any(axis=1), cosines(jnp.asarray(query, jnp.float32), unit.sum(axis=1)), -jnp.inf)


def euclidean_scores(
    support: Float[ArrayLike, "way shot dim"],
    query: Float[ArrayLike, "query dim"],
    *,
    mask: Bool[ArrayLike, "way shot"] | None = None,
) -> Float[Array, "query way"]:
    """Returns minus the squared distance from each unit query to the mean of each class's unit features.

    This is SimpleShot's classifier (Wang et al., 2019). The mean is not normalised again.
    """
    unit, real = unit_support(support, mask)
    means = unit.sum(axis=1) / jnp.maximum(real.sum(axis=1, keepdims=True), 1)
    distances = squared_distances(normalize(jnp.asarray(query, jnp.float32)), means)
    return jnp.where(real.any(axis=1), -distances, -jnp.inf)


def cosines(x: Float[Array, "n dim"], y: Float[Array, "m dim"]) -> Float[Array, "n m"]:
    return jnp.matmul(normalize(y), x.T, precision=HIGHEST).T * inverse_norm(x)[:, None]


def squared_distances(x: Float[Array, "n dim"], y: Float[Array, "m dim"]) -> Float[Array, "n m"]:
    dots = jnp.matmul(x, y.T, precision=HIGHEST)
    return jnp.sum(y * y, axis=1) - 2 * dots + jnp.sum(x * x, axis=1, keepdims=True)


def unit_support(
    support: Float[ArrayLike, "way shot dim"], mask: Bool[ArrayLike, "way shot"] | None
) -> tuple[Float[Array, "way shot dim"], Bool[Array, "way shot"]]:
    """Returns the support as unit float32 features with its padding zeroed, and the mask as an array."""
    x = jnp.asarray(support, jnp.float32)
    real = jnp.ones(x.shape[:2], bool) if mask is None else jnp.asarray(mask, bool)
    return normalize(jnp.where(real[..., None], x, 0)), real


def flat_labels(real: Bool[Array, "way shot"]) -> Int[Array, " n"]:
    """Returns the class of each row of the flattened support, and -1 for padding."""
    return jnp.where(real, jnp.arange(len(real))[:, None], -1).ravel()
