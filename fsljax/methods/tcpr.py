"""Task centroid projection removing (Xu et al., NeurIPS 2022): estimate the direction that all of a
task's classes share, and take it out of every feature."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Real

from fsljax.methods.sphere import HIGHEST, normalize

# Below this length, what a projection leaves of a unit float32 vector is mostly rounding error.
_ROUNDING = 1e-5


def mean_centroid(features: Float[ArrayLike, "n dim"]) -> Float[Array, " dim"]:
    """The direction of the mean unit feature (Eq. 2). All-zero rows are padding."""
    return normalize(normalize(jnp.asarray(features, jnp.float32)).sum(axis=0))


@jax.jit
def task_centroid(
    support: Float[ArrayLike, "n dim"],
    base: Float[ArrayLike, "m dim"],
    *,
    k: Int[ArrayLike, ""],
    p: Real[ArrayLike, ""] = 0.5,
) -> Float[Array, " dim"]:
    """The direction of the `k` base features nearest the support's mean, weighted by cosine^p (Eq. 2-5).

    `k` and `p` may be traced. All-zero rows, of the support or the bank, are padding. The authors' code
    averages the support before normalising it: pass that mean as a one-row support to do the same.

    Where the paper is silent:
    - Every feature that ties with the k-th is kept, so the bank's order does not matter.
    - A `k` above the bank's size takes the whole bank.
    - A neighbour whose cosine is not positive gets no weight, since it has no real power.
    - With no neighbour left, or `k` below 1, the result is `mean_centroid(support)`.
    """
    mean = mean_centroid(support)
    bank = jnp.asarray(base, jnp.float32)
    # Scaling the cosines and the weights spares a normalised copy of the bank.
    inverse_norm = jax.lax.rsqrt(jnp.maximum(jnp.einsum("md,md->m", bank, bank, precision=HIGHEST), 1e-24))
    cosine = jnp.einsum("d,md->m", mean, bank, precision=HIGHEST) * inverse_norm
    weight = jnp.where(cosine >= _top_k_threshold(cosine, k), cosine**p * inverse_norm, 0)
    total = jnp.einsum("m,md->d", weight, bank, precision=HIGHEST)
    largest = jnp.abs(total).max()
    return jnp.where(largest == 0, mean, normalize(total / largest))


def _top_k_threshold(cosine: Float[Array, " m"], k: Int[ArrayLike, ""]) -> Float[Array, ""]:
    """The k-th largest cosine, or the least positive number if that is larger.

    Positive floats are ordered as their bit patterns are, so fixing one bit at a time finds it exactly.
    Counting is several times as fast as `top_k`, and needs no static `k`.
    """

    def try_bit(i: Array, bits: Array) -> Array:
        trial = bits | (1 << 30) >> i
        count = jnp.sum(cosine >= jax.lax.bitcast_convert_type(trial, jnp.float32))
        return jnp.where(count >= k, trial, bits)

    bits = jax.lax.fori_loop(0, 31, try_bit, jnp.int32(0))
    return jnp.maximum(jax.lax.bitcast_convert_type(bits, jnp.float32), jnp.finfo(jnp.float32).tiny)


def remove_projection(
    features: Float[ArrayLike, "*batch dim"], centroid: Float[ArrayLike, " dim"], *, renormalize: bool = True
) -> Float[Array, "*batch dim"]:
    """Unit features less their component along the centroid (Eq. 6).

    A feature parallel to the centroid, to within 1e-5 radians, gives zero. A zero centroid removes nothing.
    The authors' code leaves out the equation's last normalisation, as `renormalize=False` does.
    """
    unit = normalize(jnp.asarray(features, jnp.float32))
    direction = normalize(jnp.asarray(centroid, jnp.float32))
    rest = unit - jnp.sum(unit * direction, axis=-1, keepdims=True) * direction
    length = jnp.linalg.norm(rest, axis=-1, keepdims=True)
    return rest * jnp.where(length < _ROUNDING, 0, 1 / length if renormalize else 1)
