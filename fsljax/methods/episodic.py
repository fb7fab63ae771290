"""The batches and the loss for fine-tuning a backbone on a support set, without a classification head."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from fsljax.methods.sphere import normalize

_SHOTS = 5  # A batch takes this many rows of a class before it moves on to the next class.
_SCALE = 10  # The inverse temperature of the cosine logits.


def draw_batch(labels: Int[Array, " row"], way: int, key: PRNGKeyArray, size: int) -> Int[Array, " size"]:
    """Returns the indices of a random batch of `size` rows. Padding, labelled -1, is never drawn.

    The batch takes up to five rows of each class, with the classes in random order. If it is not yet full, it
    takes the remaining rows, and then starts again.
    """
    row_key, class_key = jax.random.split(key)
    order = jnp.lexsort((jax.random.uniform(row_key, labels.shape), labels))
    sorted_labels = labels[order]
    spare = jnp.arange(len(labels)) - jnp.searchsorted(sorted_labels, sorted_labels) >= _SHOTS
    class_rank = jax.random.uniform(class_key, (way,))[sorted_labels]
    # The last key sorts first: padding goes to the end, after the rows beyond each class's first five.
    order = order[jnp.lexsort((class_rank, spare, sorted_labels < 0))]
    count = (labels >= 0).sum()
    # A row that is alone in its class adds no loss. If the batch would hold only such rows, it takes each
    # row at least twice, and augmentation makes different views of the copies.
    first = labels[order[:size]]
    paired = ((first[1:] == first[:-1]) & (first[1:] >= 0)).any()
    return order[jnp.arange(size) % jnp.where(paired, count, jnp.minimum(count, size // 2))]


def leave_one_out_loss(
    features: Float[Array, "n dim"], labels: Int[Array, " n"], images: Int[Array, " n"]
) -> Float[Array, ""]:
    """Returns the cross-entropy of classifying each row by its scaled cosine with the batch's class means.

    `images` identifies the image that each row is a view of. The means that a row is compared with leave out
    all views of its own image. If its class has no other image, they leave out only the row itself. A row
    that is alone in its class adds no loss.
    """
    z = normalize(features)
    same = labels[:, None] == labels
    others = images[:, None] != images
    usable = jnp.where((same & others).any(1, keepdims=True), others, ~jnp.eye(len(z), dtype=bool))
    members = usable[:, None] & same  # [i, j, k]: row k is in the mean of j's class, as row i sees it.
    logits = _SCALE * jnp.einsum("id,ijd->ij", z, normalize(members.astype(z.dtype) @ z))
    first = same.argmax(1) == jnp.arange(len(z))  # Each class's first row, so that it is counted once.
    losses = jax.nn.logsumexp(logits, 1, where=first) - jnp.diag(logits)
    counted = (usable & same).any(1)
    return jnp.sum(losses * counted) / jnp.maximum(counted.sum(), 1)
