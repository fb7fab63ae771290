"""The Shared Object Concentrator, or SOC (Luo et al. 2021, section 4.2), which classifies by matching crops.

SOC's first step, in `soc_search.py`, reduces the crops of a class's images to a list of vectors ω. The first
is what the images share most, and so is most likely the object. The second step, in this module, pairs a
query's crops with those vectors, and sums the discounted cosines of the pairs.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, ScalarLike

from fsljax.methods.blocks import map_in_blocks
from fsljax.methods.soc_search import floats_held, shared_features
from fsljax.methods.sphere import HIGHEST, inverse_norm, normalize

_Table = Float[Array, "crop crop query"]  # Weighted cosines: a row for each ω, a column for each query crop.
_Index = Int[Array, " query"]


class Matches(NamedTuple):
    """Each query's score for each class, with the indices of the first matched pair, which counts most."""

    scores: Float[Array, "query way"]
    query_crop: Int[Array, "query way"]
    omega_index: Int[Array, "query way"]


@partial(jax.jit, static_argnames=("search", "reference"))
def soc_scores(
    support: Float[ArrayLike, "way shot crop dim"],
    query: Float[ArrayLike, "query crop dim"],
    *,
    alpha: ScalarLike = 0.8,
    beta: ScalarLike = 0.8,
    mask: Bool[ArrayLike, "way shot"] | None = None,
    search: str = "auto",
    reference: bool = False,
) -> Float[Array, "query way"]:
    """Scores one episode: `shared_features` for each class, then `match_crops` with `soc_weights`.

    `mask` marks the real images of uneven classes; the padding may hold anything, and a class with no real
    image scores -inf. `reference` gives the authors' released variant, whose config sets α to 1.
    """
    way, shot, crop, dim = jnp.shape(support)
    omega = map_in_blocks(
        lambda images, real: shared_features(images, mask=real, search=search, reference=reference)[0],
        (support, mask),
        floats_held(shot, crop, dim, search),
    )
    shots = jnp.full(way, shot) if mask is None else jnp.asarray(mask, bool).sum(1)
    weights = soc_weights(shots, crop, alpha=alpha, beta=beta)
    scores = match_crops(omega, weights, query, beta=beta, reference=reference).scores
    return jnp.where(shots > 0, scores, -jnp.inf)


@partial(jax.jit, static_argnames="crops")
def soc_weights(
    shots: Int[ArrayLike, " way"], crops: int, *, alpha: ScalarLike = 0.8, beta: ScalarLike = 0.8
) -> Float[Array, "way crop"]:
    """Returns the weight α^j of each class's j-th ω in Eq. 4, counting from 0.

    `shots` is the number of images in each class. A single image's crops have no order, so α is not applied
    when every class has one image. If other classes are larger, a one-image class gives all its crops the
    β-weighted mean of α^j. Equal cosines then give every class the same score.
    """
    alphas, betas = _powers(alpha, crops), _powers(beta, crops)
    ordered = jnp.asarray(shots) > 1
    uniform = jnp.where(ordered.any(), jnp.sum(alphas * betas) / jnp.sum(betas), 1)
    return jnp.where(ordered[:, None], alphas, uniform)


@partial(jax.jit, static_argnames="reference")
def match_crops(
    omega: Float[ArrayLike, "way crop dim"],
    weights: Float[ArrayLike, "way crop"],
    query: Float[ArrayLike, "query crop dim"],
    *,
    beta: ScalarLike = 0.8,
    reference: bool = False,
) -> Matches:
    """Pairs each query's crops with each class's ω greedily, which is SOC's second step (Eq. 4).

    The score is the sum of the pairs' weighted cosines, with the n-th pair discounted by β^n. With
    `reference` only the first pair is chosen greedily, as in the authors' code. The rest are paired in the
    order in which they come, and negative matches count as zero.
    """
    crops = jnp.asarray(query, jnp.float32)
    queries, crop, _ = crops.shape
    weighted = normalize(jnp.asarray(omega, jnp.float32)) * jnp.asarray(weights, jnp.float32)[..., None]
    betas = _powers(beta, crop)
    scale = inverse_norm(crops).T

    def match_class(vectors: Array) -> tuple[Array, Array, Array]:
        # With the queries last, each step of the pairing is elementwise over them.
        table = jnp.einsum("jd,qid->jiq", vectors, crops, precision=HIGHEST) * scale
        values, row, column = (_pair_in_order if reference else _pair_greedily)(table)
        return jnp.sum(betas[:, None] * values, axis=0), column, row

    return Matches(*(x.T for x in map_in_blocks(match_class, (weighted,), queries * crop**2)))


def _pair_greedily(table: _Table) -> tuple[Float[Array, "crop query"], _Index, _Index]:
    """Returns the value of each pair in the order of choice, and the first pair's row and column."""
    index = jnp.arange(len(table))

    def take_best(table: Array, _: None) -> tuple[Array, tuple[Array, Array, Array]]:
        value, row, column = _largest(table)
        spent = (index[:, None, None] == row) | (index[:, None] == column)
        return jnp.where(spent, -jnp.inf, table), (value, row, column)

    _, (values, rows, columns) = jax.lax.scan(take_best, table, length=len(table))
    return values, rows[0], columns[0]


def _pair_in_order(table: _Table) -> tuple[Float[Array, "crop query"], _Index, _Index]:
    """Pairs as the authors' code does: the best pair, then the diagonal of what is left, largest first."""
    value, row, column = _largest(table)
    rest = jnp.arange(len(table) - 1)[:, None]
    diagonal = table[rest + (rest >= row), rest + (rest >= column), jnp.arange(table.shape[-1])]
    values = jnp.concatenate([value[None], jnp.sort(diagonal, axis=0, descending=True)])
    return jnp.maximum(values, 0), row, column


def _largest(table: _Table) -> tuple[Float[Array, " query"], _Index, _Index]:
    """Returns each query's largest entry, and the row and column where it first occurs.

    It avoids `argmax`, because XLA vectorises only `max` and `min` on a CPU.
    """
    index, last = jnp.arange(len(table))[:, None], len(table) - 1
    by_row = table.max(1)
    value = by_row.max(0)
    row = jnp.where(by_row == value, index, last).min(0)
    in_row = jnp.where(index[..., None] == row, table, -jnp.inf).max(0)
    return value, row, jnp.where(in_row == value, index, last).min(0)


def _powers(base: ScalarLike, count: int) -> Float[Array, " count"]:
    return jnp.asarray(base, jnp.float32) ** jnp.arange(count, dtype=jnp.float32)
