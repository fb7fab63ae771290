"""An exact solver for batches of small optimal transport problems."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_TOLERANCE = 1e-6  # The tolerance is a share of the gains' range.
# The most pivots for each node, so that NaN or rounding cannot keep the loop going. About two are needed.
_PIVOTS = 50


class _Basis(NamedTuple):
    """The state of the simplex method. Each constraint is the sum of one row or one column of the flow.

    The problems lie along the last axis, where XLA vectorises them.
    """

    inverse: Float[Array, "basic constraint problem"]
    cells: Array  # Each basic variable's index in the flattened flow, or -1 for a slack variable.
    flows: Float[Array, "basic problem"]
    nudges: Float[Array, "basic problem"]  # Infinitesimal perturbations of the flows, which break ties.
    duals: Float[Array, "constraint problem"]
    pivots: Array
    improving: Array


def best_flow(
    gains: Float[Array, "*batch n m"], supply: Float[Array, "*batch n"], demand: Float[Array, "*batch m"]
) -> Float[Array, "*batch n m"]:
    """Returns the flow ≥ 0 that maximises Σ gains · flow, with row sums `supply` and column sums `demand`.

    This is the revised simplex method, and no gradient passes through it. The inverse of a transport
    problem's basis holds only 0 and ±1. Storing the whole inverse therefore costs no precision, and every
    pivot is the same few array operations. The method ends when the duals prove that no other flow is better
    by more than a millionth of the gains' range for each unit of supply.
    """
    n, m = gains.shape[-2:]
    gain, supply, demand = jax.lax.stop_gradient((gains.reshape(-1, n * m).T, supply, demand))
    # With every gain positive, the best flow that stays within both sums also meets them. So the method can
    # start from no flow at all, and a slack that has left the basis need never return.
    gain = 1 + (gain - gain.min(0)) / jnp.maximum(jnp.ptp(gain, 0), 1e-30)
    limits = jnp.concatenate([supply.reshape(-1, n), demand.reshape(-1, m)], 1).T
    places, cells = jnp.arange(n + m)[:, None], jnp.arange(n * m)[:, None]

    def pivot(old: _Basis) -> _Basis:
        reduced = gain - (old.duals[:n, None] + old.duals[None, n:]).reshape(n * m, -1)
        best = reduced.max(0)
        cell, improving = jnp.where(reduced == best, cells, n * m).min(0), best > _TOLERANCE
        direction = (_picked(old.inverse, cell // m, 1) + _picked(old.inverse, n + cell % m, 1)) * improving
        # The lexicographic rule, under which degenerate pivots cannot cycle.
        falling = direction > 0
        tied = falling & (old.flows == jnp.where(falling, old.flows, jnp.inf).min(0))
        tied &= old.nudges == jnp.where(tied, old.nudges, jnp.inf).min(0)
        place = jnp.where(tied, places, n + m).min(0)
        row, leaving = _picked(old.inverse, place, 0) * improving, places == place
        change = direction - leaving
        return _Basis(
            old.inverse - change[:, None] * row,
            jnp.where(leaving, cell, old.cells),
            old.flows - change * _picked(old.flows, place, 0),
            old.nudges - change * _picked(old.nudges, place, 0),
            old.duals + best * row,
            old.pivots + 1,
            improving.any(),
        )

    start = _Basis(
        jnp.broadcast_to(jnp.eye(n + m, dtype=gain.dtype)[..., None], (n + m, *limits.shape)),
        jnp.full(limits.shape, -1, cells.dtype),
        limits,
        jnp.broadcast_to(jnp.sqrt(places + jnp.pi).astype(gain.dtype), limits.shape),
        jnp.zeros_like(limits),
        jnp.int32(0),
        jnp.bool(True),
    )
    end = jax.lax.while_loop(lambda basis: basis.improving & (basis.pivots < _PIVOTS * (n + m)), pivot, start)
    scatter = jax.vmap(lambda flows, cells: jax.ops.segment_sum(flows, cells, n * m), 1)
    return scatter(end.flows, end.cells).reshape(gains.shape)


def _picked(x: Array, places: Array, axis: int) -> Array:
    """Takes from each problem the slice along `axis` at that problem's index in `places`."""
    return jnp.take_along_axis(x, places.reshape(*[1] * (x.ndim - 1), -1), axis, mode="clip").squeeze(axis)
