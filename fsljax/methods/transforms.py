"""The feature transforms that TCPR is compared with.

Each transforms every feature independently of the others, and keeps all-zero padding at zero.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from fsljax.methods.sphere import normalize


def simpleshot(
    features: Float[ArrayLike, "*batch dim"], base_mean: Float[ArrayLike, " dim"]
) -> Float[Array, "*batch dim"]:
    """Subtracts the mean base feature and scales to unit length: SimpleShot's CL2N (Wang et al., 2019).

    Both arguments are raw features, on the same scale.
    """
    x = jnp.asarray(features, jnp.float32)
    padding = jnp.all(x == 0, axis=-1, keepdims=True)
    return jnp.where(padding, 0, normalize(x - jnp.asarray(base_mean, jnp.float32)))


def z_normalize(features: Float[ArrayLike, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Standardises each feature over its own components: ZN (Fei et al., ICCV 2021).

    The components get a mean of 0 and a population standard deviation of 1. A constant feature gives zero.
    """
    x = jnp.asarray(features, jnp.float32)
    x = x - x[..., :1]  # Makes a constant exactly zero, which subtracting its rounded mean would not.
    return normalize(x - x.mean(axis=-1, keepdims=True)) * x.shape[-1] ** 0.5


def power_transform(
    features: Float[ArrayLike, "*batch dim"], exponent: Real[ArrayLike, ""] = 0.7
) -> Float[Array, "*batch dim"]:
    """Returns sign(x)·|x|^exponent, without normalising it.

    TCPR's released code applies x^0.7 to novel features. Keeping the sign extends that to backbones whose
    features can be negative, such as ResNet-12.
    """
    x = jnp.asarray(features, jnp.float32)
    return jnp.sign(x) * jnp.abs(x) ** jnp.asarray(exponent, jnp.float32)
