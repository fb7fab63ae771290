"""Gives pseudo-labels to unlabelled rows, without assuming the classes' shares or that every row has a class.

The method is soft k-means on cosines, seeded by the labelled rows, with three changes:

- The rows are whitened with their own covariance, so that no dominant direction, such as the light, decides.
- A row is compared with the class means as they would be without it, so that it cannot confirm its own label.
- A background class takes the rows that resemble no class more than unrelated rows resemble each other.

Everything is computed from the rows' dot products. The constants were chosen with `experiments/pile.py`.
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from fsljax.methods.sphere import HIGHEST

_TINY = 1e-8
# Whitening adds a ridge to the Gram matrix, in units of the total variance. The fixed part keeps a few rows
# from being whitened until they are all equally far apart.
_FIXED_RIDGE = 0.7
_RIDGE_PER_ROW = 0.002
_ROUNDS = 8
_UNLABELLED_WEIGHT = 0.5  # In a class's mean, where a labelled row has a weight of 1.
_PRIOR_WEIGHT = 0.5  # The weight of the logits of the classifier that has seen only the labelled rows.
_BACKGROUND_LOGIT = 2.0  # The background class's logit, in standard deviations of the cosines between rows.


def whitened_cosines(gram: Float[Array, "row row"], real: Bool[Array, " row"]) -> Float[Array, "row row"]:
    """Returns the cosines between the rows after centring and whitening. Those of padding are zero.

    With X the centred rows and K = XXᵀ, the whitened dot products are X (XᵀX + rI)⁻¹ Xᵀ = (K + rI)⁻¹ K.
    """
    count, pairs = jnp.maximum(real.sum(), 1), real[:, None] & real
    means = gram.sum(1, where=pairs) / count
    centred = jnp.where(pairs, gram - means[:, None] - means + means.sum() / count, 0)
    # The floor keeps rounding errors from being magnified if all rows are the same.
    variance = jnp.maximum(jnp.trace(centred), 1e-4 * jnp.trace(gram) + _TINY) / count
    ridge = (_FIXED_RIDGE + _RIDGE_PER_ROW * count) * variance
    whitened = cho_solve((jnp.linalg.cholesky(centred + ridge * jnp.eye(len(gram))), True), centred)
    scales = jax.lax.rsqrt(jnp.maximum(jnp.diag(whitened), _TINY))
    return whitened * scales[:, None] * scales


def pseudo_labels(
    cosines: Float[Array, "row row"],
    labels: Int[Array, " row"],
    unlabelled: Bool[Array, " row"],
    prior: Float[Array, "row way"],
) -> Int[Array, " row"]:
    """Returns for each unlabelled row the class that has over half of its probability, and otherwise -1.

    `labels` is -1 for unlabelled rows and for padding. `prior` holds the logits of a classifier that was
    fitted to the labelled rows, with -inf for a class that has none.
    """
    real = unlabelled | (labels >= 0)
    other_rows = real[:, None] & real & ~jnp.eye(len(real), dtype=bool)
    spread = jnp.sqrt(jnp.square(cosines).sum(where=other_rows) / jnp.maximum(other_rows.sum(), 1) + _TINY)
    known = jax.nn.one_hot(labels, prior.shape[1])
    prior = _PRIOR_WEIGHT * (prior - prior.max(1, keepdims=True))

    def refine(_: Array, probabilities: Float[Array, "row way"]) -> Float[Array, "row way"]:
        weights = known + _UNLABELLED_WEIGHT * probabilities
        dots = jnp.matmul(cosines, weights, precision=HIGHEST)  # Of each row with each class's weighted sum.
        # Each row, which has unit length, is taken out of each sum before its cosine with that sum is taken.
        squared_lengths = (weights * dots).sum(0) - 2 * weights * dots + weights**2
        to_classes = (dots - weights) * jax.lax.rsqrt(jnp.maximum(squared_lengths, _TINY))
        logits = jnp.pad(to_classes / spread + prior, ((0, 0), (0, 1)), constant_values=_BACKGROUND_LOGIT)
        return jnp.where(unlabelled[:, None], jax.nn.softmax(logits)[:, :-1], 0)

    probabilities = jax.lax.fori_loop(0, _ROUNDS, refine, jnp.zeros_like(known))
    return jnp.where(probabilities.max(1) > 0.5, probabilities.argmax(1), -1)
