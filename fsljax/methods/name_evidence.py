"""Learns from the support how far the class names can be trusted.

A model such as SigLIP gives each image a zero-shot logit for each class's name. Names such as "3" or "type B"
give logits too, which are only noise. The support tells the two cases apart, because its labels are known
and its logits do not depend on them. Nothing needs to be held out, so this works with one image a class.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fsljax.methods.sphere import normalize

# The factors on the logits that are considered. The model's own scale is 1, and 0 ignores the names.
_FACTORS = np.linspace(0, 2, 21, dtype=np.float32)
_MEANINGLESS = 0.75  # The prior probability of the factor 0. The other factors share the rest equally.


class NameEvidence(NamedTuple):
    """What the support has shown about the class names."""

    directions: Float[Array, "way dim"]  # Their products with an image's unit feature are its logits.
    means: Float[Array, " way"]  # Each name's mean logit over the support, in which all classes count alike.
    trust: Float[Array, ""]
    layer_scale: Float[Array, ""]  # The factor on the logits in the discriminant's vector.
    score_weight: Float[Array, ""]  # The factor on the logits in the scores.

    def logits(self, features: Float[Array, "row dim"]) -> Float[Array, "row way"]:
        return normalize(features) @ self.directions.T


def trust_in_names(
    logits: Float[Array, "row way"], labels: Int[Array, " row"], present: Bool[Array, " way"]
) -> Float[Array, ""]:
    """Returns the posterior mean of the factor by which the logits best predict the labels.

    A label of -1 marks a row of padding, and only the classes that are `present` compete.
    """
    own = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[:, None], 1)[:, 0]

    def log_likelihood(factor: Array) -> Array:
        return (factor * own - jax.nn.logsumexp(factor * logits, 1, where=present)).sum(where=labels >= 0)

    prior = np.where(_FACTORS == 0, _MEANINGLESS, (1 - _MEANINGLESS) / (len(_FACTORS) - 1))
    posterior = jax.nn.softmax(jax.lax.map(log_likelihood, jnp.asarray(_FACTORS)) + np.log(prior))
    return (posterior * _FACTORS).sum()
