"""The Clustering-based Object Seeker (Luo et al. 2021, section 4.1): which crops show a class's object."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, ScalarLike

from fsljax.methods.kmeans import kmeans
from fsljax.methods.sphere import normalize

_ROUNDING = 1e-6


@partial(jax.jit, static_argnames="clusters")
def foreground_scores(
    features: Float[ArrayLike, "image crop dim"],
    key: PRNGKeyArray,
    *,
    clusters: int = 5,
    gamma: ScalarLike = 0.5,
    mask: Bool[ArrayLike, " image"] | None = None,
) -> Float[Array, "image crop"]:
    """Scores the crops of one class in [0, 1]: 1 on an object's centroid, 0 for the crop farthest from any.

    `mask` marks the real images. The padding may hold anything, and scores 0.
    """
    distances, _ = foreground_distances(features, key, clusters=clusters, gamma=gamma, mask=mask)
    eta = distances.max()
    # When every crop lies on a centroid, η is rounding error and must not be blown up to 1.
    scores = jnp.where(eta < 10 * _ROUNDING, 1, jnp.maximum(eta - distances, 0) / jnp.maximum(eta, _ROUNDING))
    scores = jnp.minimum(scores, 1)
    return scores if mask is None else jnp.where(jnp.asarray(mask)[:, None], scores, 0)


@partial(jax.jit, static_argnames=("clusters", "strict"))
def foreground_distances(
    features: Float[ArrayLike, "image crop dim"],
    key: PRNGKeyArray,
    *,
    clusters: int = 5,
    gamma: ScalarLike = 0.5,
    mask: Bool[ArrayLike, " image"] | None = None,
    strict: bool = False,
) -> tuple[Float[Array, "image crop"], Float[Array, "image crop"]]:
    """Each crop's distance to the nearest kept centroid, and to the nearest of all. Both are 0 for padding.

    A cluster is kept if a share `gamma` of the images has a crop in it; with `strict`, as in the authors'
    code, the share must exceed `gamma`. If none qualifies, which the paper leaves open, the cluster that
    covers most images is kept.
    """
    image, crop, dim = jnp.shape(features)
    real = jnp.ones(image, bool) if mask is None else jnp.asarray(mask, bool)
    unit = normalize(jnp.where(real[:, None, None], jnp.asarray(features, jnp.float32), 0))
    found = kmeans(unit.reshape(-1, dim), key, clusters=clusters, mask=jnp.repeat(real, crop))

    covered = (found.labels.reshape(image, crop, 1) == jnp.arange(clusters)).any(1).sum(0)
    excess = covered / jnp.maximum(real.sum(), 1) - gamma
    kept = (covered > 0) & (excess > _ROUNDING if strict else excess >= -_ROUNDING)
    kept |= jnp.arange(clusters) == covered.argmax()

    # Differences, since a distance near 0 that is taken from dot products is mostly rounding error.
    distances = jax.lax.map(lambda centroid: jnp.linalg.norm(unit - centroid, axis=-1), found.centroids)
    distances = jnp.where(real[:, None], distances, 0)
    return jnp.where(kept[:, None, None], distances, jnp.inf).min(0), distances.min(0)


@jax.jit
def fusion_probabilities(top_scores: Float[ArrayLike, "*batch k"]) -> Float[Array, "*batch k"]:
    """The chance of training on each of an image's best crops. The whole image gets the rest.

    The crops share the best score in proportion to their own. A negative score, which the authors' variant
    can give, counts as zero.
    """
    scores = jnp.maximum(top_scores, 0)
    total = scores.sum(-1, keepdims=True)
    return scores.max(-1, keepdims=True) * scores / jnp.where(total > 0, total, 1)
