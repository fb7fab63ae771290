"""The cosine classifier that TCPR trains afresh on each episode's support."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Real

from fsljax.methods.sphere import HIGHEST, normalize

_MOMENTUM = 0.9
_DAMPENING = 0.9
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
    """The logits scale·x·W/‖W‖ of a head trained on the support with cross-entropy.

    The paper gives no recipe, so this is its released code's: weights start at U(±1/√dim), and PyTorch's
    SGD (momentum 0.9, dampening 0.9, weight decay 1e-3) runs on reshuffled batches, the short last one
    kept. That code trains on features that TCPR left shorter than 1, as `normalize_input=False` does.

    `key` draws the start and the batch order. `mask` marks the real images: padding changes no result,
    and a class with no real image scores -inf.
    """
    x, queries = jnp.asarray(support, jnp.float32), jnp.asarray(query, jnp.float32)
    way, shot, dim = x.shape
    real = jnp.ones((way, shot), bool) if mask is None else jnp.asarray(mask)
    x = jnp.where(real[..., None], x, 0)
    if normalize_input:
        x, queries = normalize(x), normalize(queries)
    start_key, order_key = jax.random.split(key)
    start = jax.random.uniform(start_key, (way, dim), jnp.float32, -1, 1) / dim**0.5
    order = _shuffles(order_key, real.ravel(), epochs)
    weights = _train(x, real, start, order, batch_size, scale, learning_rate)
    logits = scale * jnp.matmul(queries, normalize(weights).T, precision=HIGHEST)
    return jnp.where(real.any(axis=1), logits, -jnp.inf)


def _shuffles(key: PRNGKeyArray, real: Bool[Array, " n"], epochs: int) -> Int[Array, "epoch n"]:
    """A random order of the real images for each epoch, with the padding after them."""
    draws = jax.random.uniform(key, (len(real), epochs))[jnp.cumsum(real) - 1]
    return jnp.argsort(jnp.where(real, draws.T, 2))


def _train(
    support: Float[Array, "way shot dim"],
    real: Bool[Array, "way shot"],
    start: Float[Array, "way dim"],
    order: Int[Array, "epoch n"],
    batch_size: int,
    scale: Real[ArrayLike, ""],
    learning_rate: Real[ArrayLike, ""],
) -> Float[Array, "way dim"]:
    """The weights after training from `start`, taking the flattened support in `order`."""
    way, shot, dim = support.shape
    x = support.reshape(way * shot, dim)
    with jax.default_matmul_precision("highest"):
        if way * shot >= dim:
            return _sgd(x, real, start, order, batch_size, scale, learning_rate)
        basis, coordinates = jnp.linalg.qr(x.T)
        inside = start @ basis
        outside = start - inside @ basis.T
        small = jnp.concatenate([inside, jnp.linalg.norm(outside, axis=1, keepdims=True)], axis=1)
        x = jnp.pad(coordinates.T, ((0, 0), (0, 1)))
        small = _sgd(x, real, small, order, batch_size, scale, learning_rate)
        return small[:, :-1] @ basis.T + small[:, -1:] * normalize(outside)


def _sgd(x, real, start, order, batch_size, scale, learning_rate):  # type: ignore[no-untyped-def]
    way, shot = real.shape
    epochs, n = order.shape
    batches = jnp.pad(order, ((0, 0), (0, -n % batch_size))).reshape(-1, batch_size)
    live = (jnp.arange(n + -n % batch_size) < real.sum()).reshape(-1, batch_size)
    shares = jnp.tile(live / jnp.maximum(live.sum(axis=1, keepdims=True), 1), (epochs, 1))

    def step(state, inputs):  # type: ignore[no-untyped-def]
        weights, momentum = state
        t, batch, share = inputs
        inverse_norm = jax.lax.rsqrt(jnp.sum(weights * weights, axis=1, keepdims=True))
        cosine = weights @ x[batch].T * inverse_norm
        probability = jax.nn.softmax(scale * cosine, axis=0, where=real.any(axis=1, keepdims=True))
        error = (probability - (batch // shot == jnp.arange(way)[:, None])) * share * scale * inverse_norm
        radial = jnp.sum(error * cosine, axis=1, keepdims=True) * inverse_norm
        gradient = error @ x[batch] + (_WEIGHT_DECAY - radial) * weights
        updated = _MOMENTUM * momentum + jnp.where(t == 0, 1, 1 - _DAMPENING) * gradient
        taken = share[0] > 0
        return (weights - taken * learning_rate * updated, jnp.where(taken, updated, momentum)), None

    inputs = (jnp.arange(len(batches)), batches, shares)
    return jax.lax.scan(step, (start, jnp.zeros_like(start)), inputs)[0][0]
