"""The cosine classifier that TCPR trains afresh on each episode's support."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Real

from fsljax.methods.damped_sgd import damped_sgd, shuffles
from fsljax.methods.prototypes import flat_labels
from fsljax.methods.sphere import HIGHEST, inverse_norm, normalize

_WEIGHT_DECAY = 1e-3


@partial(jax.jit, static_argnames=("epochs", "batch_size", "normalize_input"))
def cosine_head_scores(
    support: Float[ArrayLike, "way shot dim"],
    query: Float[ArrayLike, "query dim"],
    key: PRNGKeyArray,
    *,
    mask: Bool[ArrayLike, "way shot"] | None = None,
    epochs: int = 100,
    batch_size: int = 4,
    scale: Real[ArrayLike, ""] = 5.0,
    learning_rate: Real[ArrayLike, ""] = 0.01,
    normalize_input: bool = True,
) -> Float[Array, "query way"]:
    """Trains a cosine head on the support with cross-entropy, and returns the queries' logits scale·x·W/‖W‖.

    The TCPR paper gives no recipe, so this function follows its released code. The weights start at
    U(±1/√dim), and PyTorch's SGD (momentum 0.9, dampening 0.9, weight decay 1e-3) runs on reshuffled batches,
    including the short last one. That code trains on features that TCPR left shorter than 1, as
    `normalize_input=False` does.

    `key` draws the initial weights and the batch order. `mask` marks the real images: padding changes no
    result, and a class with no real image scores -inf.
    """
    x, queries = jnp.asarray(support, jnp.float32), jnp.asarray(query, jnp.float32)
    way, shot, dim = x.shape
    real = jnp.ones((way, shot), bool) if mask is None else jnp.asarray(mask, bool)
    x = jnp.where(real[..., None], x, 0)
    if normalize_input:
        x, queries = normalize(x), normalize(queries)
    weights = train_cosine_head(
        x.reshape(-1, dim),
        flat_labels(real),
        way,
        key,
        epochs=epochs,
        batch_size=batch_size,
        scale=scale,
        learning_rate=learning_rate,
    )
    return jnp.where(real.any(axis=1), jnp.matmul(queries, weights.T, precision=HIGHEST), -jnp.inf)


def train_cosine_head(
    x: Float[Array, "n dim"],
    labels: Int[Array, " n"],
    way: int,
    key: PRNGKeyArray,
    epochs: int,
    batch_size: int,
    scale: Real[ArrayLike, ""],
    learning_rate: Real[ArrayLike, ""],
) -> Float[Array, "way dim"]:
    """Trains a cosine head and returns scale·W/‖W‖. Rows of padding must be zero, and labelled -1."""
    scale, learning_rate = jnp.asarray(scale, jnp.float32), jnp.asarray(learning_rate, jnp.float32)
    start_key, order_key = jax.random.split(key)
    start = jax.random.uniform(start_key, (way, x.shape[1]), jnp.float32, -1, 1) / x.shape[1] ** 0.5
    order = shuffles(order_key, labels >= 0, epochs)
    return scale * normalize(_train(x, labels, start, order, batch_size, scale, learning_rate))


def _train(
    x: Float[Array, "n dim"],
    labels: Int[Array, " n"],
    start: Float[Array, "way dim"],
    order: Int[Array, "epoch n"],
    batch_size: int,
    scale: Float[Array, ""],
    learning_rate: Float[Array, ""],
) -> Float[Array, "way dim"]:
    """Returns the weights after SGD from `start`, which visits the support's rows in `order`.

    Every gradient is a linear combination of support features and the weights themselves, so the weights
    never leave the span of the support and `start`. SGD depends only on dot products. It can therefore run on
    the rows of the Cholesky factor of those vectors' Gram matrix, which have the same dot products. At 5-way
    5-shot a vector then has 30 components in place of 640.
    """
    way, dim = start.shape
    rows = jnp.concatenate([x, start])
    with jax.default_matmul_precision("highest"):
        if len(rows) >= dim:
            return _sgd(x, labels, start, order, batch_size, scale, learning_rate)
        gram = rows @ rows.T
        # Repeated and zero rows make the Gram matrix singular. A ridge as large as its rounding error is
        # enough to prevent that.
        ridge = jnp.diag(gram) * (len(rows) + 32) * jnp.finfo(jnp.float32).eps + 1e-20
        factor = jnp.linalg.cholesky(gram + jnp.diag(ridge))
        small = _sgd(factor[:-way], labels, factor[-way:], order, batch_size, scale, learning_rate)
        return jax.lax.linalg.triangular_solve(factor, small, lower=True) @ rows


def _sgd(
    x: Float[Array, "n dim"],
    labels: Int[Array, " n"],
    start: Float[Array, "way dim"],
    order: Int[Array, "epoch n"],
    batch_size: int,
    scale: Float[Array, ""],
    learning_rate: Float[Array, ""],
) -> Float[Array, "way dim"]:
    """Runs SGD on the cosine head's cross-entropy and weight decay, with the gradient written out by hand."""
    classes = jnp.arange(len(start))[:, None]
    present = jnp.zeros(len(start) + 1, bool).at[labels].set(True)[:-1, None]

    def gradient(weights: Array, batch: Array, targets: Array, share: Array) -> Array:
        shrink = inverse_norm(weights)[:, None]
        cosine = weights @ x[batch].T * shrink
        probability = jax.nn.softmax(scale * cosine, axis=0, where=present)
        error = (probability - (targets == classes)) * share * scale * shrink
        # The logits do not depend on ‖W‖, so the loss's gradient has no component along W.
        radial = jnp.sum(error * cosine, axis=1, keepdims=True) * shrink
        return error @ x[batch] + (_WEIGHT_DECAY - radial) * weights

    return damped_sgd(gradient, start, labels, order, batch_size, learning_rate)
