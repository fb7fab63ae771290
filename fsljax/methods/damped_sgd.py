"""SGD with dampened momentum, as CloserLook's code and its successors use to train a head on a support."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Real

_MOMENTUM = 0.9
_DAMPENING = 0.9


def shuffles(key: PRNGKeyArray, real: Bool[Array, " n"], epochs: int) -> Int[Array, "epoch n"]:
    """Returns a random order of the real images for each epoch, with the padding after them."""
    # The i-th real image takes the i-th row of draws, wherever the padding lies.
    draws = jax.random.bits(key, (len(real), epochs), jnp.uint32)[jnp.cumsum(real) - 1].T
    draws = jnp.where(real, draws >> 1, jnp.uint32(1 << 31))
    # With each index in its draw's low bits a plain sort will do, which is far faster than argsort.
    low = jnp.uint32(2 ** max(12, len(real).bit_length()) - 1)
    packed = draws & ~low | jnp.arange(len(real), dtype=jnp.uint32)
    return (jnp.sort(packed, stable=False) & low).astype(jnp.int32)


def damped_sgd(
    gradient: Callable[[Array, Array, Array, Array], Array],
    start: Float[Array, "way *shape"],
    labels: Int[Array, " n"],
    order: Int[Array, "epoch n"],
    batch_size: int,
    learning_rate: Real[Array, ""] | float,
) -> Float[Array, "way *shape"]:
    """Returns the weights after PyTorch's SGD with a momentum and a dampening of 0.9.

    `order` comes from `shuffles`, and padding is labelled -1. An epoch's short last batch is kept.
    `gradient(weights, rows, targets, shares)` must return the gradient of one batch's loss, where `rows` are
    the batch's indices, `targets` are their labels, and `shares` weight each row's loss.
    """
    epochs, n = order.shape
    # Batches have one shape. A slot's share of its batch's mean loss is 0 past the last real image.
    batches = jnp.pad(order, ((0, 0), (0, -n % batch_size))).reshape(-1, batch_size)
    live = (jnp.arange(n + -n % batch_size) < (labels >= 0).sum()).reshape(-1, batch_size).astype(jnp.float32)
    shares = jnp.tile(live / jnp.maximum(live.sum(axis=1, keepdims=True), 1), (epochs, 1))

    def step(state: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
        weights, momentum = state
        t, batch, targets, share = inputs
        # PyTorch does not dampen its first step.
        fresh = jnp.where(t == 0, 1, 1 - _DAMPENING) * gradient(weights, batch, targets, share)
        updated = _MOMENTUM * momentum + fresh
        taken = share[0] > 0  # A batch of nothing but padding is no step.
        return (weights - taken * learning_rate * updated, jnp.where(taken, updated, momentum)), None

    inputs = (jnp.arange(len(batches)), batches, labels[batches], shares)
    return jax.lax.scan(step, (start, jnp.zeros_like(start)), inputs)[0][0]
