"""Geometry on the unit sphere, which every method works on."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Accelerators multiply float32 in lower precision by default, which reorders close similarities.
HIGHEST = jax.lax.Precision.HIGHEST


def normalize(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Scales to unit length. A zero vector stays zero, with a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))
