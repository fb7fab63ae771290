"""SOC's first step: what the images of one class have in common (Luo et al. 2021, Eq. 1 to 3)."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fsljax.errors import UserError, check_choice
from fsljax.methods.sphere import HIGHEST, normalize

SEARCHES = ("auto", "exact", "iterative")
AUTO_TUPLES = 2**15  # "auto" enumerates up to here, which covers 7 crops at 5-shot
MAX_TUPLES = 2**24  # "exact" holds one float for each: 64 MB a class

_START_IMAGES = 8
_ASCENT_STEPS = 4


@partial(jax.jit, static_argnames=("search", "reference"))
def shared_features(
    support: Float[Array, "shot crop dim"],
    *,
    mask: Bool[Array, " shot"] | None = None,
    search: str = "auto",
    reference: bool = False,
) -> tuple[Float[Array, "crop dim"], Int[Array, "crop shot"]]:
    """Returns a class's unit vectors ω, the most shared first, and the crops that each was made from.

    Each round takes from every image the remaining crop that agrees best with the other images' picks;
    `picks[round, image]` names it, and is -1 for padding. A single image keeps its crops in their order.

    `search="exact"` enumerates the crop^shot choices of Eq. 2, and "iterative" climbs Eq. 3, which has the
    same optimum. "auto" enumerates if the real images give at most `AUTO_TUPLES` choices. With `reference`
    the last ω repeats the one before, as in the authors' code.
    """
    check_choice("SOC search", search, SEARCHES)
    shot, crop, _ = support.shape
    real = jnp.ones(shot, bool) if mask is None else mask.astype(bool)
    features = normalize(jnp.where(real[:, None, None], support.astype(jnp.float32), 0))

    if shot == 1 or crop == 1:
        picks = jnp.broadcast_to(jnp.arange(crop)[:, None], (crop, shot))
    elif search == "exact" or (search == "auto" and crop**shot <= AUTO_TUPLES):
        picks = _enumerate(features)
    elif mask is None:
        picks = _ascend(features, real)
    else:
        picks = _search_padded(features, real, enumerate_few=search == "auto")

    omega = normalize(features[jnp.arange(shot), picks].sum(1))
    if reference and crop > 1:
        omega = omega.at[-1].set(jnp.where(real.sum() > 1, omega[-2], omega[-1]))
    return omega, jnp.where(real, picks, -1)


def floats_held(shot: int, crop: int, dim: int, search: str) -> int:
    """Roughly the memory that one class's search takes, for deciding how many to run at once."""
    tuples = min(crop**shot, MAX_TUPLES if search == "exact" else AUTO_TUPLES)
    return tuples + 4 * shot * crop * dim


def _search_padded(
    features: Float[Array, "shot crop dim"], real: Bool[Array, " shot"], *, enumerate_few: bool
) -> Int[Array, "crop shot"]:
    """Searches a class as it would be searched without its padding."""
    shot, crop, _ = features.shape
    order = jnp.argsort(~real, stable=True)
    features, real = features[order], real[order]
    picks = _ascend(features, real)
    few = max(k for k in range(1, min(shot, AUTO_TUPLES.bit_length())) if k == 1 or crop**k <= AUTO_TUPLES)
    if enumerate_few and few > 1:
        picks = jnp.where(real.sum() <= few, picks.at[:, :few].set(_enumerate(features[:few])), picks)
    picks = jnp.where(real.sum() == 1, jnp.arange(crop)[:, None], picks)
    return picks[:, jnp.argsort(order)]


def _enumerate(features: Float[Array, "shot crop dim"]) -> Int[Array, "crop shot"]:
    """Eq. 2 from the table of cosines. Padding is zero, so it adds nothing to any sum."""
    shot, crop, dim = features.shape
    if crop**shot > MAX_TUPLES:
        raise UserError(
            f"SOC's exact search over {crop} crops of {shot} images would try {crop}^{shot} choices, and its "
            f"limit is {MAX_TUPLES:,}. Use search='auto' or 'iterative', or fewer crops."
        )
    flat = features.reshape(-1, dim)
    table = jnp.matmul(flat, flat.T, precision=HIGHEST).reshape(shot, crop, shot, crop)

    total = jnp.zeros(1)
    for k in reversed(range(shot - 1)):
        later = _outer_sum([table[k, :, j] for j in range(k + 1, shot)])
        total = (later + total).reshape(-1)
    split = shot // 2
    total = total.reshape(crop**split, -1)

    def take_best(spent: Array, _: None) -> tuple[Array, Array]:
        rows, columns = _outer_sum(list(spent[:split])), _outer_sum(list(spent[split:]))
        row = jnp.argmax(jnp.max(total + columns, axis=1) + rows)
        column = jnp.argmax(total[row] + columns)
        pick = jnp.stack(jnp.unravel_index(row * columns.size + column, (crop,) * shot))
        return jnp.where(pick[:, None] == jnp.arange(crop), -jnp.inf, spent), pick

    spent, picks = jax.lax.scan(take_best, jnp.zeros((shot, crop)), length=crop - 1)
    return jnp.concatenate([picks, jnp.argmax(spent, axis=1)[None]])


def _outer_sum(terms: list[Array]) -> Array:
    """Every sum of one entry from each term's last axis, in row-major order."""
    total = terms[-1]
    for term in reversed(terms[:-1]):
        total = (term[..., :, None] + total[..., None, :]).reshape(*term.shape[:-1], -1)
    return total


def _ascend(features: Float[Array, "shot crop dim"], real: Bool[Array, " shot"]) -> Int[Array, "crop shot"]:
    """Eq. 3 by projected gradient ascent, from every crop of the first images. Padding comes last.

    The gradient at ω is the sum of each image's nearest crop. The objective is convex, so the longest step,
    which puts ω on the gradient itself, never loses: there is no learning rate.
    """
    shot, crop, dim = features.shape
    flat = features.reshape(-1, dim)
    gram = jnp.matmul(flat, flat.T, precision=HIGHEST) if len(flat) <= 2 * dim else None

    def similarities(mix: Array) -> Array:
        """Each crop's product with ω, where ω is given as a weighted sum of crops."""
        rows = mix.reshape(len(mix), -1)
        if gram is not None:
            return jnp.matmul(rows, gram, precision=HIGHEST).reshape(mix.shape)
        omega = jnp.matmul(rows, flat, precision=HIGHEST)
        return jnp.matmul(omega, flat.T, precision=HIGHEST).reshape(mix.shape)

    images = min(shot, _START_IMAGES)
    starts = similarities(jnp.eye(images * crop, shot * crop).reshape(-1, shot, crop))
    usable = jnp.repeat(real[:images], crop)

    def take_best(spent: Array, _: None) -> tuple[Array, Array]:
        def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            gradient = jax.nn.one_hot(jnp.argmax(state[1] + spent, axis=-1), crop)
            return gradient, similarities(gradient)

        chosen, products = jax.lax.fori_loop(0, _ASCENT_STEPS, step, (jnp.zeros_like(starts), starts))
        best = chosen[jnp.argmax(jnp.where(usable, jnp.sum(chosen * products, axis=(1, 2)), -jnp.inf))]
        return jnp.where(best > 0, -jnp.inf, spent), jnp.argmax(best, axis=-1)

    spent, picks = jax.lax.scan(take_best, jnp.zeros((shot, crop)), length=crop - 1)
    return jnp.concatenate([picks, jnp.argmax(spent, axis=1)[None]])
