"""Training on a support alone: batches of it, a loss that needs no head, and what may be varied."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fsljax.methods.sphere import normalize

_SCALE = 10
# Leaves and aerial views stay below these. Small arrows on cluttered grounds have a mean of 0.04.
_MEAN_COSINE, _CLASS_COSINE = 0.025, 0.06


def draw_batch(labels: Int[Array, " row"], way: int, key: PRNGKeyArray, size: int) -> Int[Array, " size"]:
    """A pair of rows from each class in turn, round after round, with repeats. -1 is padding."""
    row_key, class_key = jax.random.split(key)
    order = jnp.lexsort((jax.random.uniform(row_key, labels.shape), labels))
    sorted_labels = labels[order]
    pair = (jnp.arange(len(labels)) - jnp.searchsorted(sorted_labels, sorted_labels)) // 2
    turn = jax.random.uniform(class_key, (way,))[sorted_labels]
    order, count = order[jnp.lexsort((turn, pair, sorted_labels < 0))], (labels >= 0).sum()
    # A class's only row adds no loss. Where all are such rows, each must come twice, as two views.
    first = labels[order[:size]]
    paired = ((first[1:] == first[:-1]) & (first[1:] >= 0)).any()
    return order[jnp.arange(size) % jnp.where(paired, count, jnp.minimum(count, size // 2))]


def leave_one_out_loss(
    features: Float[Array, "n dim"], labels: Int[Array, " n"], images: Int[Array, " n"]
) -> Float[Array, ""]:
    """Cross-entropy of ten times the cosine with each class's mean, less the views of the row's own image.

    Where a class has one image, only the row itself is left out. A class's only row adds no loss.
    """
    z, same = normalize(features), labels[:, None] == labels
    others = images[:, None] != images
    usable = jnp.where((same & others).any(1, keepdims=True), others, ~jnp.eye(len(z), dtype=bool))
    members = usable[:, None] & same  # For row i, those that make the mean of row j's class.
    logits = _SCALE * jnp.einsum("id,ijd->ij", z, normalize(members.astype(z.dtype) @ z))
    first = same.argmax(1) == jnp.arange(len(z))  # One column for each class.
    losses = jax.nn.logsumexp(logits, 1, where=first) - jnp.diag(logits)
    counted = (usable & same).any(1)
    return jnp.sum(losses * counted) / jnp.maximum(counted.sum(), 1)


def aimless(
    changes: Sequence[Float[Array, "row _"]], labels: Int[Array, " row"], way: int
) -> Bool[Array, ""]:
    """Whether the changes of a class's rows point in unrelated directions, by their cosines in all layers.

    A change that bears on the class moves its rows alike, whatever else differs between them. A class of
    one row cannot tell, so then the answer is no.
    """
    shots = jax.ops.segment_sum(jnp.ones(len(labels)), labels, way)

    def summed_cosines(z: Array) -> Array:
        return (jax.ops.segment_sum(z, labels, way) ** 2 - jax.ops.segment_sum(z**2, labels, way)).sum(1)

    sums = jnp.stack([summed_cosines(normalize(x)) for x in changes]).mean(0)
    cosines, present = sums / jnp.maximum(shots * (shots - 1), 1), shots > 0
    each = ((cosines < _CLASS_COSINE) & (shots > 1)).all(where=present)
    return each & (cosines.mean(where=present) < _MEAN_COSINE)
