"""Training on a support alone: batches of it, a loss that needs no head, and what may be varied."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from fsljax.methods.sphere import normalize

_SCALE = 10
_ALIKE = 1.1  # Leaves and aerial views come to at most 1.08, and hand signs to 2 or more.


def draw_batch(labels: Int[Array, " row"], way: int, key: PRNGKeyArray, size: int) -> Int[Array, " size"]:
    """Two rows of each class, in random order, then two more, and at last those again. -1 is padding."""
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


def keeps_classes(
    plain: Sequence[Float[Array, "row _"]],
    varied: Sequence[Float[Array, "row _"]],
    labels: Int[Array, " row"],
    way: int,
) -> Bool[Array, ""]:
    """Whether in every class a varied row is hardly further from the other rows than it was before.

    The ratio of the cosine distances is averaged over the layers. A class of one row refuses.
    """
    shots = jax.ops.segment_sum(jnp.ones(len(labels)), labels, way)

    def ratio(x: Array, y: Array) -> Array:
        others = jax.ops.segment_sum(x, labels, way)[labels] - x
        before, after = (
            jax.ops.segment_sum(shots[labels] - 1 - (z * others).sum(1), labels, way) for z in (x, y)
        )
        return after / jnp.maximum(before, 1e-6)

    ratios = jnp.stack([ratio(normalize(x), normalize(y)) for x, y in zip(plain, varied, strict=True)])
    return ((ratios.mean(0) < _ALIKE) & (shots > 1)).all(where=shots > 0)
