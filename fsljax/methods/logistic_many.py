"""Logistic regression on thousands of rows that are almost linearly separable.

On such data, the bound on the curvature that sets `fit_logistic`'s step is far too cautious. That solver then
takes some twenty times as many steps as the conjugate gradients used here.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Real

from fsljax.methods.logistic import Affine

# The tolerance applies to the gradient. Because of the penalty, it also bounds the weights' relative error.
_TOLERANCE = 3e-4
_MAX_STEPS, _LINE_STEPS = 500, 4
# Roughly how many rows end near a decision boundary. It scales the preconditioner, so it changes the speed
# and not the result.
_BOUNDARY_ROWS = 20


def fit_logistic_on_many(
    x: Float[Array, "n dim"], labels: Int[Array, " n"], way: int, c: Real[ArrayLike, ""]
) -> Affine:
    """Fits `fit_logistic`'s model by preconditioned Polak-Ribière conjugate gradients.

    Rows of padding must be zero, and labelled -1.
    """
    real, targets = labels[:, None] >= 0, jax.nn.one_hot(labels, way, dtype=jnp.float32).T
    mean, present = x.sum(0) / real.sum(), targets.any(1, keepdims=True)
    x = jnp.concatenate([x - mean, jnp.ones_like(x[:, :1])], 1) * real
    penalty = (jnp.arange(x.shape[1]) < len(mean)) / jnp.asarray(c, x.dtype)
    preconditioner = jnp.linalg.inv(x.T @ x * _BOUNDARY_ROWS / (real.sum() + 100) + jnp.diag(penalty))

    def best_length(weights: Array, logits: Array, direction: Array, change: Array) -> Array:
        """Finds the step length by Newton's method, and bisects if a step leaves the known bracket."""

        def refine(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            t, low, high = state
            p = jax.nn.softmax(logits + t * change, 0, where=present)
            slope = ((p - targets) * change).sum() + (penalty * (weights + t * direction) * direction).sum()
            curvature = (p * (change - (p * change).sum(0)) ** 2).sum() + (penalty * direction**2).sum()
            low, high = jnp.where(slope < 0, t, low), jnp.where(slope > 0, t, high)
            t -= slope / jnp.maximum(curvature, 1e-30)
            return jnp.where((low <= t) & (t <= high), t, (low + high) / 2), low, high

        return jax.lax.fori_loop(0, _LINE_STEPS, refine, tuple(map(jnp.float32, (0, -jnp.inf, jnp.inf))))[0]

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        weights, logits, direction, earlier, earlier_size, steps, _ = state
        gradient = (jax.nn.softmax(logits, 0, where=present) - targets) @ x + penalty * weights
        descent = gradient @ preconditioner
        direction = jax.nn.relu((descent * (gradient - earlier)).sum() / earlier_size) * direction - descent
        change = direction @ x.T
        t = best_length(weights, logits, direction, change)
        far = c * jnp.linalg.norm(gradient) > _TOLERANCE * jnp.linalg.norm(weights)
        moved = weights + t * direction, logits + t * change
        return *moved, direction, gradient, (descent * gradient).sum(), steps + 1, far

    zero = jnp.zeros((way, x.shape[1]), x.dtype)
    start: tuple[Array, ...] = (zero, 0 * targets, zero, zero, jnp.float32(1), jnp.int32(0), jnp.bool(True))
    weights = jax.lax.while_loop(lambda state: state[-1] & (state[-2] < _MAX_STEPS), step, start)[0]
    return Affine(mean, weights[:, :-1].T, weights[:, -1])
