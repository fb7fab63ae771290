"""A linear discriminant whose covariance is shrunk, so that it needs no more rows than classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, Int

from fsljax.methods.sphere import HIGHEST

_LEAST_SPREAD = 1e-6  # Of unit vectors that are all the same.


class Discriminant(NamedTuple):
    """Gaussian classes of one covariance C, where C⁻¹ = I - nuisanceᵀ nuisance."""

    centre: Float[Array, " dim"]
    spread: Float[Array, ""]  # The rows' total variance.
    nuisance: Float[Array, "rank dim"]  # What varies within the classes.
    weights: Float[Array, "way dim"]  # C⁻¹ times each class's mean.
    offsets: Float[Array, " way"]  # The squared length of each mean under C⁻¹, or infinity if there is none.

    def distances(self, x: Float[Array, "query dim"]) -> Float[Array, "query way"]:
        """The squared Mahalanobis distance to each class's mean, in units of the spread."""
        x = x - self.centre
        own = (x * x).sum(1) - (_dots(x, self.nuisance) ** 2).sum(1)
        return (own[:, None] - 2 * _dots(x, self.weights) + self.offsets) / self.spread


def fit_discriminant(
    x: Float[Array, "row dim"], labels: Int[Array, " row"], way: int, shrinkage: Float[ArrayLike, ""]
) -> Discriminant:
    """C = I + S / (shrinkage · spread), with S the scatter within classes. Padding is labelled -1.

    S is a sum, so it outweighs the identity as rows are added. Woodbury's identity inverts C through a
    Gram matrix, which is never larger than dim by dim.
    """
    real = labels[:, None] >= 0
    centre = x.sum(0, where=real) / real.sum()
    x = jnp.where(real, x - centre, 0)
    spread = jnp.maximum((x * x).sum() / jnp.maximum(real.sum() - 1, 1), _LEAST_SPREAD)
    shots = jax.ops.segment_sum(jnp.ones(len(x)), labels, way)
    means = jax.ops.segment_sum(x, labels, way) / jnp.maximum(shots, 1)[:, None]
    residuals = jnp.where(real, x - means[labels], 0)
    if len(residuals) > x.shape[1]:
        residuals = jnp.linalg.qr(residuals, mode="r")  # Fewer rows of the same scatter.
    gram = _dots(residuals, residuals) + shrinkage * spread * jnp.eye(len(residuals))
    nuisance = solve_triangular(jnp.linalg.cholesky(gram), residuals, lower=True)
    weights = means - _dots(_dots(means, nuisance), nuisance.T)
    return Discriminant(
        centre, spread, nuisance, weights, jnp.where(shots > 0, (weights * means).sum(1), jnp.inf)
    )


def _dots(a: Float[Array, "a dim"], b: Float[Array, "b dim"]) -> Float[Array, "a b"]:
    return jnp.matmul(a, b.T, precision=HIGHEST)
