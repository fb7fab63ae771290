"""Training on a support alone: batches of it, and a loss that needs no head."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax.methods.sphere import normalize

_SHOTS = 5
_SCALE = 10


def draw_batch(labels: Int[Array, " row"], way: int, key: PRNGKeyArray, size: int) -> Int[Array, " size"]:
    """Up to five rows each of classes in random order, then other rows, then those again. -1 is padding."""
    row_key, class_key = jax.random.split(key)
    order = jnp.lexsort((jax.random.uniform(row_key, labels.shape), labels))
    sorted_labels = labels[order]
    spare = jnp.arange(len(labels)) - jnp.searchsorted(sorted_labels, sorted_labels) >= _SHOTS
    turn = jax.random.uniform(class_key, (way,))[sorted_labels]
    order, count = order[jnp.lexsort((turn, spare, sorted_labels < 0))], (labels >= 0).sum()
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
