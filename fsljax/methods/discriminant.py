"""A linear discriminant whose means and covariance are shrunk, so that one row a class is enough."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, Int

from fsljax.methods.sphere import HIGHEST, normalize

_TINY = 1e-8  # Unit vectors whose variance is less are the same but for rounding.
_PRIOR_ROWS = 20  # The layers' prior weights count as much as this many rows.
_MOST_WEIGHT = 2.0
_CLASSES_AT_ONCE = 512


class Discriminant(NamedTuple):
    """Gaussian classes of one covariance C, where C⁻¹ = I - nuisanceᵀ nuisance."""

    centre: Float[Array, " dim"]
    variance: Float[Array, ""]  # Of all rows, summed over the components.
    nuisance: Float[Array, "rank dim"]  # What varies within the classes.
    weights: Float[Array, "way dim"]  # C⁻¹ times each class's mean.
    lengths: Float[Array, " way"]  # The squared length of each mean under C⁻¹.
    shots: Float[Array, " way"]
    shares: Float[Array, " way"]  # How much of each mean's way from the centre is believed.

    def distances(
        self, x: Float[Array, "query dim"], shrunk: bool = True
    ) -> tuple[Float[Array, "query way"], Float[Array, " query"]]:
        """Squared Mahalanobis distances to each class and to the centre, in units of the variance."""
        x, shares = x - self.centre, self.shares if shrunk else 1
        to_centre = (x * x).sum(1) - (_dots(x, self.nuisance) ** 2).sum(1)
        to_classes = to_centre[:, None] - 2 * shares * _dots(x, self.weights) + shares**2 * self.lengths
        to_classes = jnp.where(self.shots > 0, to_classes, jnp.inf)
        return jnp.maximum(to_classes / self.variance, _TINY), jnp.maximum(to_centre / self.variance, _TINY)


def fit_discriminant(
    x: Float[Array, "row dim"], labels: Int[Array, " row"], way: int, shrinkage: Float[ArrayLike, ""]
) -> Discriminant:
    """The covariance is that within the classes plus `shrinkage` · variance · I. Padding is labelled -1.

    Woodbury's identity inverts it through a Gram matrix of at most dim by dim.

    Each class's mean counts the centre as one more row, or the noisy mean of a small class would be far from
    everything. It moves at most half as far as its nearest neighbour lies, so it keeps its own place.
    """
    centre, shots, means, residuals, variances = _moments(x, labels, way)
    variance = jnp.maximum(variances.sum(), _TINY)
    if len(residuals) > x.shape[1]:
        residuals = jnp.linalg.qr(residuals, mode="r")  # Fewer rows, of the same scatter.
    gram = _dots(residuals, residuals) + shrinkage * variance * shots.sum() * jnp.eye(len(residuals))
    nuisance = solve_triangular(jnp.linalg.cholesky(gram), residuals, lower=True)
    weights = means - _dots(_dots(means, nuisance), nuisance.T)
    lengths = (weights * means).sum(1)

    def to_nearest(label: Array) -> Array:
        apart = lengths[label] + lengths - 2 * jnp.matmul(means, weights[label], precision=HIGHEST)
        return apart.min(where=(shots > 0) & (jnp.arange(way) != label), initial=jnp.inf)

    nearest = jax.lax.map(to_nearest, jnp.arange(way), batch_size=min(way, _CLASSES_AT_ONCE))
    room = jnp.sqrt(jnp.maximum(nearest, 0) / jnp.maximum(lengths, _TINY)) / 2
    shares = 1 - jnp.minimum(1 / (shots + 1), room)
    return Discriminant(centre, variance, nuisance, weights, lengths, shots, shares)


def layer_weights(
    layers: Sequence[Float[Array, "row _"]], labels: Int[Array, " row"], way: int, prior: Float[ArrayLike, ""]
) -> Float[Array, " layer"]:
    """How much the squared distances of each layer of unit vectors count, where the last one's count 1.

    The evidence is a layer's Fisher ratio over the last one's. One row a class gives none, and leaves
    the others at `prior`.
    """
    _, shots, _, residuals, variances = _moments(jnp.concatenate(layers, axis=1), labels, way)
    # The degrees of freedom within the classes. A class of nothing but copies has none.
    freedom = (1 - 1 / jnp.maximum(shots[labels], 1)).sum(where=(residuals**2).sum(1) > _TINY)
    both = jnp.stack([variances, (residuals**2).sum(0) / jnp.maximum(freedom, 1)], axis=1)
    layer_of = np.repeat(np.arange(len(layers)), [x.shape[1] for x in layers])
    total, within = jnp.maximum(jax.ops.segment_sum(both, layer_of, len(layers)), _TINY).T
    fisher = jnp.maximum(total / within - 1, _TINY)
    evidence = jnp.minimum(fisher / fisher[-1], _MOST_WEIGHT)
    return ((freedom * evidence + _PRIOR_ROWS * prior) / (freedom + _PRIOR_ROWS)).at[-1].set(1)


def likeness(x: Float[Array, "row dim"], labels: Int[Array, " row"]) -> Float[Array, ""]:
    """The squared mean cosine of different rows. The more alike they are, the more others must tell."""
    return jnp.maximum(1 - _moments(normalize(x), jnp.minimum(labels, 0), 1).variances.sum(), 0) ** 2


class _Moments(NamedTuple):
    centre: Float[Array, " dim"]
    shots: Float[Array, " way"]
    means: Float[Array, "way dim"]  # From the centre.
    residuals: Float[Array, "row dim"]  # From the class's mean.
    variances: Float[Array, " dim"]


def _moments(x: Float[Array, "row dim"], labels: Int[Array, " row"], way: int) -> _Moments:
    real = labels[:, None] >= 0
    centre = x.sum(0, where=real) / real.sum()
    x = jnp.where(real, x - centre, 0)
    shots = jax.ops.segment_sum(jnp.ones(len(x)), labels, way)
    means = jax.ops.segment_sum(x, labels, way) / jnp.maximum(shots, 1)[:, None]
    variances = (x * x).sum(0) / jnp.maximum(real.sum() - 1, 1)
    return _Moments(centre, shots, means, jnp.where(real, x - means[labels], 0), variances)


def _dots(a: Float[Array, "a dim"], b: Float[Array, "b dim"]) -> Float[Array, "a b"]:
    return jnp.matmul(a, b.T, precision=HIGHEST)
