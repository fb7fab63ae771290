"""Helpers for scaling features to unit length, as most methods do."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# Accelerators multiply float32 in lower precision by default, which reorders close similarities.
HIGHEST = jax.lax.Precision.HIGHEST


def normalize(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Scales to unit length. A zero vector stays zero, with a finite gradient."""
    return x * inverse_norm(x)[..., None]


def inverse_norm(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch"]:
    """Returns 1/‖x‖, which is kept finite at zero.

    Scaling the dot products of a large `x` by this result avoids a normalised copy of `x`.
    """
    return jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1), 1e-24))


def unit(x: Float[np.ndarray, "*batch dim"]) -> Float[np.ndarray, "*batch dim"]:
    """Scales to unit length like `normalize`, but in NumPy, where a new shape costs no compilation."""
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
