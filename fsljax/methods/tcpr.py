"""Task Centroid Projection Removing, or TCPR (Xu et al., NeurIPS 2022).

TCPR estimates the task's centroid, which is the direction that all of its classes share, and removes that
direction from every feature.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Real

from fsljax.methods.sphere import HIGHEST, inverse_norm, normalize

# Below this length, what a projection leaves of a unit float32 vector is mostly rounding error.
_ROUNDING = 1e-5
_TINY = float(jnp.finfo(jnp.float32).tiny)
_STRIPES = 16


def mean_centroid(features: Float[ArrayLike, "n dim"]) -> Float[Array, " dim"]:
    """Returns the direction of the mean unit feature (Eq. 2). All-zero rows are padding."""
    return normalize(normalize(jnp.asarray(features, jnp.float32)).sum(axis=0))


@jax.jit
def task_centroid(
    support: Float[ArrayLike, "n dim"],
    base: Float[ArrayLike, "m dim"],
    *,
    k: Int[ArrayLike, ""],
    p: Real[ArrayLike, ""] = 0.5,
) -> Float[Array, " dim"]:
    """Estimates the task's centroid from the `k` base features nearest the support's mean (Eq. 2 to 5).

    The result is the direction of the sum of those unit features, each weighted by its cosine^p.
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
    scale = inverse_norm(bank)
    cosine = jnp.einsum("d,md->m", mean, bank, precision=HIGHEST) * scale
    # exp and log are vectorised on a CPU, and pow is not. Eq. 4's denominator cancels in Eq. 5.
    power = jnp.exp(jnp.asarray(p, jnp.float32) * jnp.log(jnp.maximum(cosine, _TINY)))
    weight = jnp.where(cosine >= _top_k_threshold(cosine, k), power * scale, 0)
    total = jnp.einsum("m,md->d", weight, bank, precision=HIGHEST)
    largest = jnp.abs(total).max()  # A large p leaves a total too small to square.
    return jnp.where(largest == 0, mean, normalize(total / largest))


def _top_k_threshold(cosine: Float[Array, " m"], k: Int[ArrayLike, ""]) -> Float[Array, ""]:
    """Returns the k-th largest cosine, or the smallest positive number if that is larger."""
    # Under vmap a CPU takes the episodes in turn, so that the bisection's 31 passes stay in its cache.
    in_turn = jax.custom_batching.sequential_vmap(_bisect)
    return jax.lax.platform_dependent(jax.lax.stop_gradient(cosine), k, cpu=in_turn, default=_bisect)


def _bisect(cosine: Float[Array, " m"], k: Int[ArrayLike, ""]) -> Float[Array, ""]:
    """Finds the threshold of `_top_k_threshold` by bisection on the bits of a float32.

    Positive floats are ordered as their bit patterns are, so fixing one bit at a time is exact. Counting the
    cosines above each trial is many times as fast as `top_k`, and needs no static `k`.
    """
    stripes = jnp.pad(cosine, (0, -len(cosine) % _STRIPES)).reshape(_STRIPES, -1)

    def try_bit(bits: Array, bit: Array) -> tuple[Array, None]:
        trial = jax.lax.bitcast_convert_type(bits | bit, jnp.float32)
        # Adding whole stripes first is elementwise, which XLA vectorises better than one long sum.
        count = jnp.sum(sum((stripe >= trial).astype(jnp.float32) for stripe in stripes), dtype=jnp.int32)
        return jnp.where(count >= k, bits | bit, bits), None

    bits, _ = jax.lax.scan(try_bit, jnp.int32(0), 2 ** jnp.arange(30, -1, -1, dtype=jnp.int32))
    return jnp.maximum(jax.lax.bitcast_convert_type(bits, jnp.float32), _TINY)


def remove_projection(
    features: Float[ArrayLike, "*batch dim"], centroid: Float[ArrayLike, " dim"], *, renormalize: bool = True
) -> Float[Array, "*batch dim"]:
    """Normalises the features, and removes their component along the centroid (Eq. 6).

    A feature parallel to the centroid, to within 1e-5 radians, gives zero. A zero centroid removes nothing.
    The authors' code leaves out the equation's last normalisation, as `renormalize=False` does.
    """
    unit = normalize(jnp.asarray(features, jnp.float32))
    direction = normalize(jnp.asarray(centroid, jnp.float32))
    rest = unit - jnp.sum(unit * direction, axis=-1, keepdims=True) * direction
    scale = inverse_norm(rest)[..., None]
    return rest * jnp.where(scale > 1 / _ROUNDING, 0, scale if renormalize else 1)
