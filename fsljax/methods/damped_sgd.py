"""The SGD with which CloserLook's code, and much after it, trains a head on each episode's support."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real

from fsljax.methods.cosine_head import _shuffles as shuffles

__all__ = ["damped_sgd", "shuffles"]

_MOMENTUM = 0.9
_DAMPENING = 0.9


def damped_sgd(
    gradient: Callable[[Array, Array, Array, Array], Array],
    start: Float[Array, "way *shape"],
    labels: Int[Array, " n"],
    order: Int[Array, "epoch n"],
    batch_size: int,
    learning_rate: Real[Array, ""] | float,
) -> Float[Array, "way *shape"]:
    """PyTorch's SGD with momentum and dampening of 0.9, the short last batch kept. Padding is labelled -1.

    `gradient(weights, rows, their labels, shares)` is that of the batch's loss, weighted by the shares.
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
