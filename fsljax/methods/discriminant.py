"""Linear discriminant analysis (LDA) with shrinkage, which works with as little as one row in each class.

LDA models each class as a Gaussian with its own mean and a covariance that all classes share. A query belongs
to the class at the smallest Mahalanobis distance, which discounts the directions in which the rows vary
within their classes. A support set has too few rows for the plain estimates, so `fit_discriminant` shrinks
the covariance towards the identity, and each class's mean towards the mean of all rows. That overall mean is
called the centre here. If the classes differ in size, it also corrects the distances for the error in the
means, which would otherwise give the large classes most of the queries.

`layer_weights` and `likeness` decide how much each of a backbone's layers counts in the vectors that
`learners/adapt.py` fits the discriminant to. In every function, a label of -1 marks a row of padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from fsljax.methods.sphere import HIGHEST, normalize

_TINY = 1e-8  # Unit vectors whose variance is below this differ only by rounding.
_PRIOR_ROWS = 20  # The prior on a layer's weight counts as much as this many rows of evidence.
_MOST_WEIGHT = 2.0  # The cap on a layer's Fisher ratio, relative to the last layer's.
# The covariance discounts some of the noise in a class's mean, and this share is taken to remain. The value
# is empirical: anything from 0.7 to 1 gives about the same accuracy.
_NOISE_KEPT = 0.75
_MOST_NOISE = 0.75  # At most this share of the squared distance between two means is put down to noise.
# The covariance keeps at most this many directions. Any further one has about as much variance as the
# default shrinkage adds, or less, so it would hardly be discounted.
_MOST_RANK = 512
_CLASSES_AT_ONCE = 512  # Bounds the memory that the distances between all pairs of classes take.
_MANY_CLASSES = 1024  # Beyond this, each class's nearest neighbour is sought in a random projection.
_PROJECTED_DIM = 256


class Discriminant(NamedTuple):
    """A fitted discriminant: Gaussian classes that share one covariance C.

    C is scaled to be 1 in the directions in which no class varies. It is stored as a low-rank correction of
    the identity, C⁻¹ = I - nuisanceᵀ nuisance. The class means are measured from the centre.
    """

    centre: Float[Array, " dim"]  # The mean of all rows.
    variance: Float[Array, ""]  # The total variance of all rows, summed over the components.
    nuisance: Float[Array, "rank dim"]  # Spans the directions in which the rows vary within their classes.
    weights: Float[Array, "way dim"]  # C⁻¹ times each class's mean.
    lengths: Float[Array, " way"]  # The squared length of each mean under C⁻¹.
    shots: Float[Array, " way"]  # The number of rows in each class.
    shares: Float[Array, " way"]  # The factor that shrinks each mean towards the centre. 1 is no shrinkage.
    offsets: Float[Array, " way"]  # Added to the squared distances, to favour no class for its size.

    def distances(
        self, x: Float[Array, "query dim"], shrunk: bool = True
    ) -> tuple[Float[Array, "query way"], Float[Array, " query"]]:
        """Returns the squared Mahalanobis distances from each query to each class's mean, and to the centre.

        Both are divided by the total variance. A class that has no row is infinitely far. With
        `shrunk=False`, the means are not shrunk towards the centre, and no offsets are added.
        """
        x = x - self.centre
        shares, offsets = (self.shares, self.offsets) if shrunk else (1, 0)
        # For a mean m with share s, (x - s·m)ᵀ C⁻¹ (x - s·m) = xᵀ C⁻¹ x - 2s · xᵀ C⁻¹ m + s² · mᵀ C⁻¹ m.
        to_centre = (x * x).sum(1) - (_dots(x, self.nuisance) ** 2).sum(1)
        to_classes = to_centre[:, None] - 2 * shares * _dots(x, self.weights) + shares**2 * self.lengths
        to_classes = jnp.where(self.shots > 0, to_classes + offsets, jnp.inf)
        return jnp.maximum(to_classes / self.variance, _TINY), jnp.maximum(to_centre / self.variance, _TINY)


def fit_discriminant(
    x: Float[Array, "row dim"], labels: Int[Array, " row"], way: int, shrinkage: Float[ArrayLike, ""]
) -> Discriminant:
    """Fits the shared covariance and the class means to the labelled rows `x`.

    The covariance is the pooled within-class covariance plus `shrinkage` · total variance · I. With one row
    in each class the first term is zero, and the distances are Euclidean.

    Each class's mean is shrunk as if the centre were one more of its rows. Otherwise the noisy mean of a
    small class would be far from every query. A mean moves by at most half of the distance to the nearest
    other mean, so that the classes stay apart. `_size_offsets` corrects for the noise that is left.
    """
    centre, shots, means, residuals, variances = _moments(x, labels, way)
    variance = jnp.maximum(variances.sum(), _TINY)

    # With R the residuals and λ = shrinkage · variance · rows, C = I + RᵀR / λ. Woodbury's identity gives
    # C⁻¹ = I - Rᵀ (RRᵀ + λI)⁻¹ R, which needs only the Gram matrix of R's rows.
    nuisance = _whitened_rows(_fewer_rows(residuals), shrinkage * variance * shots.sum())
    weights = means - _dots(_dots(means, nuisance), nuisance.T)
    lengths = (weights * means).sum(1)

    nearest = _to_nearest_mean(means, weights, shots > 0)
    # Half of the distance to the nearest other mean, as a share of this mean's distance from the centre.
    most_shrinkage = jnp.sqrt(nearest / jnp.maximum(lengths, _TINY)) / 2
    shares = 1 - jnp.minimum(1 / (shots + 1), most_shrinkage)
    within_variance = (residuals**2).sum() / jnp.maximum(jnp.maximum(shots - 1, 0).sum(), 1)
    return Discriminant(
        centre=centre,
        variance=variance,
        nuisance=nuisance,
        weights=weights,
        lengths=lengths,
        shots=shots,
        shares=shares,
        offsets=_size_offsets(shots, shares, within_variance, nearest),
    )


def _size_offsets(
    shots: Float[Array, " way"],
    shares: Float[Array, " way"],
    within_variance: Float[Array, ""],
    nearest: Float[Array, " way"],
) -> Float[Array, " way"]:
    """Returns what to add to each class's squared distances, so that large and small classes compete fairly.

    A mean of n rows has an error, whose expected squared length is the within-class variance over n. In many
    dimensions that error is nearly orthogonal to everything else, so it adds the same amount to the squared
    distance of every query, including those of the class itself. A class of one row beside one of 200 then
    loses most of its own queries. The remedy is to remove that amount from the distances.

    Only the excess over the largest class is removed, so classes of equal size get no offsets. It is added to
    the other classes and not subtracted from its own, which keeps the distances positive.
    """
    rows = jnp.maximum(shots, 1)
    # At a variance of 1, a mean of n rows has a squared error of 1 / n, and is then shrunk by n / (n + 1).
    shrunk_error = rows / (rows + 1) ** 2
    # The largest class has the smallest error. `excess` is the share of each class's error beyond that.
    excess = 1 - shrunk_error.min() / shrunk_error
    # Two means are at least as far apart as their errors, so a close neighbour shows that the error is small.
    # Without this limit, a small class could take all the queries of a large and varied one.
    error = jnp.minimum(_NOISE_KEPT * within_variance / rows * excess, _MOST_NOISE * nearest)
    inflation = jnp.where(shots > 0, shares**2 * error, 0)
    return inflation.max() - inflation


def _fewer_rows(residuals: Float[Array, "row dim"]) -> Float[Array, "rank dim"]:
    """Returns a matrix of a bounded number of rows that has the same RᵀR as the residuals R, or nearly so.

    The bound makes the cost of a fit grow only linearly with the rows.
    """
    rows, dim = residuals.shape
    if rows <= min(dim, _MOST_RANK):
        return residuals
    if dim <= _MOST_RANK:
        return jnp.linalg.qr(residuals, mode="r")
    # Random directions pick out mixtures of R's rows, in which the directions of large variance dominate. R
    # is then projected on an orthonormal basis of those mixtures, which gives the Nyström approximation of
    # RᵀR. The ridge guards the Cholesky factorisation against rounding.
    sketch = _dots(_random_directions(_MOST_RANK, dim), residuals)
    basis = _whitened_rows(sketch, ridge=1e-6 * (sketch**2).sum() + _TINY)
    return _dots(basis, residuals.T)


def _whitened_rows(x: Float[Array, "row dim"], ridge: Float[ArrayLike, ""]) -> Float[Array, "row dim"]:
    """Returns L⁻¹x, where LLᵀ = xxᵀ + ridge · I. With a ridge of zero, its rows would be orthonormal."""
    gram = _dots(x, x) + ridge * jnp.eye(len(x))
    return solve_triangular(jnp.linalg.cholesky(gram), x, lower=True)


def _to_nearest_mean(
    means: Float[Array, "way dim"], weights: Float[Array, "way dim"], present: Bool[Array, " way"]
) -> Float[Array, " way"]:
    """Returns the squared Mahalanobis distance from each mean to the nearest other, or inf if there is none.

    `weights` is C⁻¹ times `means`. Among many classes, the neighbour is chosen approximately.
    """
    way, dim = means.shape
    left, right = means, weights
    if way > _MANY_CLASSES and dim > _PROJECTED_DIM:
        left = right = _dots(weights, _random_directions(_PROJECTED_DIM, dim))
    lengths = (left * right).sum(1)

    def neighbour(label: Array) -> Array:
        apart = lengths - 2 * jnp.matmul(left, right[label], precision=HIGHEST)
        return jnp.where(present & (jnp.arange(way) != label), apart, jnp.inf).argmin()

    other = jax.lax.map(neighbour, jnp.arange(way), batch_size=min(way, _CLASSES_AT_ONCE))
    distances = ((means - means[other]) * (weights - weights[other])).sum(1)
    return jnp.where(present.sum() > 1, jnp.maximum(distances, 0), jnp.inf)


def _random_directions(count: int, dim: int) -> Float[Array, "count dim"]:
    """Returns a matrix of random signs, which is the same in every call."""
    return jax.random.rademacher(jax.random.key(0), (count, dim), jnp.float32)


def layer_weights(
    layers: Sequence[Float[Array, "row _"]], labels: Int[Array, " row"], way: int, prior: Float[ArrayLike, ""]
) -> Float[Array, " layer"]:
    """Returns a weight for the squared distances of each layer of unit vectors. The last layer's weight is 1.

    A layer's Fisher ratio, its variance between the classes over its variance within them, measures how well
    it separates the classes. The evidence for a layer is its Fisher ratio divided by the last layer's. Its
    weight is a weighted mean of that evidence and `prior`, in which the evidence counts for more as the
    classes get more rows. One row in each class gives no evidence, and every layer but the last then gets
    `prior`.
    """
    _, shots, _, residuals, variances = _moments(jnp.concatenate(layers, axis=1), labels, way)
    # The within-class degrees of freedom: n - 1 for a class of n rows, and none if its rows are all copies.
    freedom = (1 - 1 / jnp.maximum(shots[labels], 1)).sum(where=(residuals**2).sum(1) > _TINY)
    within_variances = (residuals**2).sum(0) / jnp.maximum(freedom, 1)
    # Sum the total and the within-class variance over the components of each layer.
    by_component = jnp.stack([variances, within_variances], axis=1)
    layer_of_component = np.repeat(np.arange(len(layers)), [x.shape[1] for x in layers])
    total, within = jnp.maximum(jax.ops.segment_sum(by_component, layer_of_component, len(layers)), _TINY).T
    fisher = jnp.maximum(total / within - 1, _TINY)  # The between-class variance is total - within.
    evidence = jnp.minimum(fisher / fisher[-1], _MOST_WEIGHT)
    weights = (freedom * evidence + _PRIOR_ROWS * prior) / (freedom + _PRIOR_ROWS)
    return weights.at[-1].set(1)


def likeness(x: Float[Array, "row dim"], labels: Int[Array, " row"]) -> Float[Array, ""]:
    """Returns the square of the mean cosine between different rows, or 0 if that mean is negative.

    A value near 1 says that this feature hardly tells the images apart, so that other features should count
    for more. `labels` serves only to mark the padding.
    """
    moments = _moments(normalize(x), jnp.minimum(labels, 0), 1)  # All real rows form one class.
    # For unit vectors, the mean cosine over pairs is 1 minus the total sample variance.
    mean_cosine = 1 - moments.variances.sum()
    return jnp.maximum(mean_cosine, 0) ** 2


class _Moments(NamedTuple):
    centre: Float[Array, " dim"]  # The mean of all rows.
    shots: Float[Array, " way"]  # The number of rows in each class.
    means: Float[Array, "way dim"]  # Each class's mean minus the centre.
    residuals: Float[Array, "row dim"]  # Each row minus its class's mean. Zero for padding.
    variances: Float[Array, " dim"]  # The sample variance of each component over all rows.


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
