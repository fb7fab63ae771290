"""The Clustering-based Object Seeker, or COS (Luo et al. 2021, section 4.1), which finds foreground crops.

A class's object appears in most of the class's images, while the backgrounds differ. COS uses this to find
the object without any labelled boxes. For one class:

1. Each image is cropped at random many times, and each crop is embedded (`foreground/seek.py`).
2. k-means clusters the unit features of all the crops.
3. A cluster is kept as an object if at least a share γ of the images have a crop in it. The other clusters
   are taken for background.
4. A crop's foreground score is 1 - d / η, where d is its distance to the nearest kept centroid, and η is the
   largest d in the class.

`foreground_distances` does steps 2 and 3. `foreground_scores` adds step 4, for programs that call COS on one
class. A run does step 4 itself, in `foreground/seek.py`, because it can also follow the authors' code, in
which all classes share one η.

Training then uses fusion sampling: it draws one of an image's top-scoring crops, or else the whole image,
with the probabilities that `fusion_probabilities` returns.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, ScalarLike

from fsljax.methods.kmeans import kmeans
from fsljax.methods.sphere import normalize

_ROUNDING = 1e-6  # Differences this small are taken for float32 rounding error.


@partial(jax.jit, static_argnames="clusters")
def foreground_scores(
    features: Float[ArrayLike, "image crop dim"],
    key: PRNGKeyArray,
    *,
    clusters: int = 5,
    gamma: ScalarLike = 0.5,
    mask: Bool[ArrayLike, " image"] | None = None,
) -> Float[Array, "image crop"]:
    """Returns the foreground score 1 - d / η of each crop of one class (section 4.1, step 4).

    The score is 1 for a crop that lies on a kept centroid, and 0 for the crop that is farthest from them.
    `clusters` is the paper's H and `gamma` is its γ. `mask` marks the real images. The padding may hold
    anything, and scores 0.
    """
    distances, _ = foreground_distances(features, key, clusters=clusters, gamma=gamma, mask=mask)
    eta = distances.max()
    # When every crop lies on a centroid, η is rounding error. Dividing by it would spread that noise over
    # [0, 1], so all crops score 1.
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
    """Clusters one class's crops, and returns their distances to the centroids (the paper's section 4.1).

    The first result is each crop's distance to the nearest kept centroid. The second is its distance to the
    nearest centroid of all, from which the authors' code takes η. Both are 0 for the images that `mask` marks
    as padding with False.

    A cluster is kept if at least a share `gamma` of the images have a crop in it. With `strict`, as in the
    authors' code, the share must exceed `gamma`. If no cluster qualifies, which the paper leaves open, the
    one that covers the most images is kept.
    """
    image, crop, dim = jnp.shape(features)
    real = jnp.ones(image, bool) if mask is None else jnp.asarray(mask, bool)
    unit = normalize(jnp.where(real[:, None, None], jnp.asarray(features, jnp.float32), 0))
    clustering = kmeans(unit.reshape(-1, dim), key, clusters=clusters, mask=jnp.repeat(real, crop))

    # A cluster covers an image if it holds at least one of the image's crops.
    in_cluster = clustering.labels.reshape(image, crop, 1) == jnp.arange(clusters)  # [image, crop, cluster]
    images_covered = in_cluster.any(1).sum(0)
    coverage = images_covered / jnp.maximum(real.sum(), 1)  # The paper's l(z).
    excess = coverage - gamma
    kept = (images_covered > 0) & (excess > _ROUNDING if strict else excess >= -_ROUNDING)
    kept |= jnp.arange(clusters) == images_covered.argmax()

    # The distances come from differences, because one near 0 that is computed from dot products is mostly
    # rounding error.
    distances = jax.lax.map(lambda centroid: jnp.linalg.norm(unit - centroid, axis=-1), clustering.centroids)
    distances = jnp.where(real[:, None], distances, 0)  # [cluster, image, crop]
    to_nearest_kept = jnp.where(kept[:, None, None], distances, jnp.inf).min(0)
    to_nearest = distances.min(0)
    return to_nearest_kept, to_nearest


@jax.jit
def fusion_probabilities(top_scores: Float[ArrayLike, "*batch k"]) -> Float[Array, "*batch k"]:
    """Returns the probability of training on each of an image's top-scoring crops (section 4.1).

    The probabilities sum to the image's best score, and each is in proportion to its crop's score. The whole
    image gets the remaining probability. A negative score, which the authors' variant can give, counts as
    zero.
    """
    scores = jnp.maximum(top_scores, 0)
    total = scores.sum(-1, keepdims=True)
    return scores.max(-1, keepdims=True) * scores / jnp.where(total > 0, total, 1)
