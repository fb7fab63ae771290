"""k-means with k-means++ seeding. All restarts are computed together, as one batch."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from fsljax.core.errors import UserError
from fsljax.methods.sphere import HIGHEST

# scikit-learn's defaults.
_MAX_ITERATIONS = 300
_TOLERANCE = 1e-4

_Points = Float[Array, "n dim"]
_Squares = Float[Array, " n"]  # |x|² of each point
_Real = Bool[Array, " n"]
_Centroids = Float[Array, "restart cluster dim"]


class Clustering(NamedTuple):
    """The result of `kmeans`.

    `labels` is -1 for padding. `inertia` is the sum of the squared distances from the points to their
    centroids.
    """

    centroids: Float[Array, "clusters dim"]
    labels: Int[Array, " n"]
    inertia: Float[Array, ""]


@partial(jax.jit, static_argnames=("clusters", "restarts"))
def kmeans(
    points: Float[ArrayLike, "n dim"],
    key: PRNGKeyArray,
    *,
    clusters: int,
    restarts: int = 10,
    mask: Bool[ArrayLike, " n"] | None = None,
) -> Clustering:
    """Returns the best of `restarts` runs of Lloyd's algorithm for Euclidean k-means.

    Each run starts from greedy k-means++ seeds. It stops as scikit-learn's does: when no label changes, or
    its centroids move by less than 1e-4 of the data's variance. `mask` marks the real points. No random draw
    depends on the padding or on its amount.
    """
    if clusters < 1 or restarts < 1:
        raise UserError(f"k-means needs at least one cluster and one restart, not {clusters} and {restarts}.")
    points = jnp.asarray(points, jnp.float32)
    real = jnp.ones(len(points), bool) if mask is None else jnp.asarray(mask, bool)
    count = jnp.maximum(real.sum(), 1)
    points = jnp.where(real[:, None], points, 0)
    # Distances come from |x|² - 2x·c + |c|², which cancels badly far from the origin.
    mean = points.sum(0) / count
    points = jnp.where(real[:, None], points - mean, 0)
    squares = jnp.sum(points * points, axis=1)

    seeds = _seed(points, squares, real, key, clusters, restarts)
    centroids = _lloyd(points, squares, real, seeds, _TOLERANCE * squares.sum() / count / points.shape[1])
    distances = jnp.where(real, _squared_distances(points, squares, centroids), 0)
    best = jnp.argmin(distances.min(1).sum(1))
    labels = jnp.where(real, distances[best].argmin(0), -1)
    return Clustering(centroids[best] + mean, labels, distances[best].min(0).sum())


def _squared_distances(
    points: _Points, squares: _Squares, centroids: _Centroids
) -> Float[Array, "restart cluster n"]:
    """Computes the distances with one matrix product, which reads the points once for all restarts."""
    products = jnp.einsum("rcd,nd->rcn", centroids, points, precision=HIGHEST)
    return jnp.maximum(jnp.sum(centroids * centroids, axis=-1)[..., None] - 2 * products + squares, 0)


def _seed(
    points: _Points, squares: _Squares, real: _Real, key: PRNGKeyArray, clusters: int, restarts: int
) -> _Centroids:
    """Chooses initial centroids by greedy k-means++.

    For each seed after the first, a few candidates are drawn in proportion to their squared distance from the
    nearest earlier seed. The candidate that lowers the inertia most is kept.
    """
    trials = 2 + int(math.log(clusters))
    uniform = jax.random.uniform(key, (clusters, restarts, trials), jnp.float32)

    @jax.vmap
    def draw(weights: Array, uniform: Array) -> Array:
        # Inverting the cumulative sum takes one random number a draw, however many points are padding.
        weights = jnp.where(weights.sum() > 0, weights, real)
        cumulative = jnp.where(weights > 0, jnp.cumsum(weights), -1)
        return jnp.argmax(cumulative >= uniform[:, None] * cumulative.max(), axis=1)

    def add_seed(nearest: Array, uniform: Array) -> tuple[Array, Array]:
        candidates = points[draw(nearest, uniform)]
        after = jnp.minimum(nearest[:, None], _squared_distances(points, squares, candidates))
        best = jnp.arange(restarts), after.sum(-1).argmin(1)
        return after[best], candidates[best]

    first = points[draw(jnp.zeros((restarts, len(points))), uniform[0, :, :1])]
    nearest = jnp.where(real, _squared_distances(points, squares, first)[:, 0], 0)
    _, rest = jax.lax.scan(add_seed, nearest, uniform[1:])
    return jnp.concatenate([first, rest.swapaxes(0, 1)], axis=1)


def _lloyd(
    points: _Points, squares: _Squares, real: _Real, seeds: _Centroids, tolerance: Float[Array, ""]
) -> _Centroids:
    """Runs Lloyd's algorithm until all restarts have converged. A converged restart no longer moves."""
    restarts, clusters, _ = seeds.shape

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        centroids, before, running, iteration = state
        distances = _squared_distances(points, squares, centroids)
        labels = jnp.where(real, distances.argmin(1), -1)
        members = jax.nn.one_hot(labels, clusters, axis=1, dtype=jnp.float32)
        sizes = members.sum(-1, keepdims=True)
        means = jnp.einsum("rcn,nd->rcd", members, points, precision=HIGHEST) / jnp.maximum(sizes, 1)
        # An empty cluster starts again at the point that is farthest from its centroid.
        farthest = points[jnp.where(real, distances.min(1), -1).argmax(1)]
        means = jnp.where(sizes > 0, means, farthest[:, None])
        moving = (labels != before).any(1) & (jnp.sum((means - centroids) ** 2, axis=(1, 2)) > tolerance)
        return jnp.where(running[:, None, None], means, centroids), labels, running & moving, iteration + 1

    unlabelled = jnp.full((restarts, len(points)), -1)
    start: tuple[Array, ...] = seeds, unlabelled, jnp.ones(restarts, bool), jnp.array(0)
    return jax.lax.while_loop(lambda s: s[2].any() & (s[3] < _MAX_ITERATIONS), iterate, start)[0]
