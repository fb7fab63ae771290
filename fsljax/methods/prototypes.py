"""Classifiers that compare a query with each class's mean.

`mask` marks the real images. Padding may hold anything, and a class with no real image scores -inf.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from fsljax.methods.sphere import HIGHEST, inverse_norm, normalize


def prototype_scores(
    support: Float[ArrayLike, "way shot dim"],
    query: Float[ArrayLike, "query dim"],
    *,
    mask: Bool[ArrayLike, "way shot"] | None = None,
) -> Float[Array, "query way"]:
    """The cosine between each query and the mean of each class's unit features."""
    unit, real = unit_support(support, mask)
    prototypes = normalize(unit.sum(axis=1))
    x = jnp.asarray(query, jnp.float32)
    cosine = jnp.matmul(prototypes, x.T, precision=HIGHEST).T * inverse_norm(x)[:, None]
    return jnp.where(real.any(axis=1), cosine, -jnp.inf)


def euclidean_scores(
    support: Float[ArrayLike, "way shot dim"],
    query: Float[ArrayLike, "query dim"],
    *,
    mask: Bool[ArrayLike, "way shot"] | None = None,
) -> Float[Array, "query way"]:
    """Minus the squared distance from each unit query to the mean of each class's unit features.

    This is SimpleShot's classifier (Wang et al., 2019). The mean is not normalised again.
    """
    unit, real = unit_support(support, mask)
    means = unit.sum(axis=1) / jnp.maximum(real.sum(axis=1, keepdims=True), 1)
    x = normalize(jnp.asarray(query, jnp.float32))
    dots = jnp.matmul(x, means.T, precision=HIGHEST)
    scores = 2 * dots - jnp.sum(means * means, axis=1) - jnp.sum(x * x, axis=1, keepdims=True)
    return jnp.where(real.any(axis=1), scores, -jnp.inf)


def unit_support(
    support: Float[ArrayLike, "way shot dim"], mask: Bool[ArrayLike, "way shot"] | None
) -> tuple[Float[Array, "way shot dim"], Bool[Array, "way shot"]]:
    """The support as unit float32 features with its padding zeroed, and the mask as an array."""
    x = jnp.asarray(support, jnp.float32)
    real = jnp.ones(x.shape[:2], bool) if mask is None else jnp.asarray(mask, bool)
    return normalize(jnp.where(real[..., None], x, 0)), real
