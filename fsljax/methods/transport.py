"""Exact optimal transport between small sets, many problems at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_TOLERANCE = 1e-6  # As a share of the gains' range.
_PIVOTS = 50  # A bound for each node, against NaN and rounding. About two are taken.


class _Basis(NamedTuple):
    """A constraint is a row's or a column's sum. Problems lie along the last axis, which vectorises."""

    inverse: Float[Array, "basic constraint problem"]
    cells: Array  # Of each basic variable, in the flattened flow. -1 for a slack.
    flows: Float[Array, "basic problem"]
    nudges: Float[Array, "basic problem"]  # Infinitely small additions to the flows, which break their ties.
    duals: Float[Array, "constraint problem"]
    pivots: Array
    improving: Array


def best_flow(
    gains: Float[Array, "*batch n m"], supply: Float[Array, "*batch n"], demand: Float[Array, "*batch m"]
) -> Float[Array, "*batch n m"]:
    """The flow ≥ 0 with these row and column sums that maximises Σ gains · flow. It has no gradient.

    This is the revised simplex method. A transport problem's basis has an inverse of 0 and ±1, so keeping
    that whole costs no precision, and every pivot is the same few array operations. It ends when the duals
    prove that no flow gains more than a millionth of the gains' range more, for each unit of supply.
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
    """Each problem's own slice along `axis`."""
    return jnp.take_along_axis(x, places.reshape(*[1] * (x.ndim - 1), -1), axis, mode="clip").squeeze(axis)
