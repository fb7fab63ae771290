"""SOC's first step, which finds what the images of one class have in common (Luo et al. 2021, Eq. 1 to 3)."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from fsljax.core.errors import UserError, check_choice
from fsljax.methods.sphere import HIGHEST, normalize

SEARCHES = ("auto", "exact", "iterative")
AUTO_TUPLES = 2**15  # "auto" enumerates up to here, which covers 7 crops at 5-shot
MAX_TUPLES = 2**24  # "exact" holds one float for each: 64 MB a class

_START_IMAGES = 8
# For each step of the ascent, whether an image chooses by the others' picks alone.
_LEAVE_OUT = (False, True, True, False, False)


@partial(jax.jit, static_argnames=("search", "reference"))
def shared_features(
    support: Float[ArrayLike, "shot crop dim"],
    *,
    mask: Bool[ArrayLike, " shot"] | None = None,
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
    features = jnp.asarray(support, jnp.float32)
    shot, crop, _ = features.shape
    real = jnp.ones(shot, bool) if mask is None else jnp.asarray(mask, bool)
    features = normalize(jnp.where(real[:, None, None], features, 0))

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
    """Estimates the floats that one class's search holds in memory, to decide how many to run at once."""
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
    # "auto" enumerates a class of up to this many real images.
    few = max(k for k in range(1, min(shot, AUTO_TUPLES.bit_length())) if k == 1 or crop**k <= AUTO_TUPLES)
    if enumerate_few and few > 1:
        picks = jnp.where(real.sum() <= few, picks.at[:, :few].set(_enumerate(features[:few])), picks)
    picks = jnp.where(real.sum() == 1, jnp.arange(crop)[:, None], picks)
    return picks[:, jnp.argsort(order)]


def _enumerate(features: Float[Array, "shot crop dim"]) -> Int[Array, "crop shot"]:
    """Solves Eq. 2 exactly in each round, from the table of cosines between all crops.

    Split the images in two halves, and write a choice of crops in each as 0/1 vectors u and v. The cosines
    across the halves sum to uᵀ·table·v, so one matrix product covers every choice: a row for each u, a column
    for each v. Cosines within a half add a term to the row or column, and later rounds set that term to -inf
    where a crop has been used. Padding is zero, so it adds nothing to any sum.
    """
    shot, crop, dim = features.shape
    if crop**shot > MAX_TUPLES:
        raise UserError(
            f"SOC's exact search over {crop} crops of {shot} images would try {crop}^{shot} choices, and its "
            f"limit is {MAX_TUPLES:,}. Use search='auto' or 'iterative', or fewer crops."
        )
    flat = features.reshape(-1, dim)
    dot = partial(jnp.matmul, precision=HIGHEST)
    table = dot(flat, flat.T)
    halves = range(shot // 2), range(shot // 2, shot)
    first, second = (_choices(half, shot, crop) for half in halves)
    across = dot(dot(first, table), second.T)
    in_first, in_second = (_agreements(table.reshape(shot, crop, shot, crop), half) for half in halves)

    def take_best(spent: Array, _: None) -> tuple[Array, Array]:
        rows = jnp.where(dot(first, spent) > 0, -jnp.inf, in_first)
        columns = jnp.where(dot(second, spent) > 0, -jnp.inf, in_second)
        # A max over everything and two short argmaxes cost much less than an argmax over everything.
        row = jnp.argmax(jnp.max(across + columns, axis=1) + rows)
        chosen = first[row] + second[jnp.argmax(across[row] + columns)]
        return spent + chosen, chosen

    spent, chosen = jax.lax.scan(take_best, jnp.zeros_like(table[0]), length=crop - 1)
    # The last round has no choice left.
    return jnp.concatenate([chosen, 1 - spent[None]]).reshape(crop, shot, crop).argmax(-1)


def _choices(images: range, shot: int, crop: int) -> Float[Array, "choice n"]:
    """Lists every way to take one crop from each of `images`, as 0/1 rows over all of the class's crops."""
    picks = np.indices((crop,) * len(images)).reshape(len(images), -1).T
    rows = np.zeros((len(picks), shot, crop), np.float32)
    rows[np.arange(len(picks))[:, None], images, picks] = 1
    return jnp.asarray(rows.reshape(len(picks), -1))


def _agreements(table: Float[Array, "shot crop shot crop"], images: range) -> Float[Array, " choice"]:
    """Returns the sum of the pairwise cosines within each row of `_choices`.

    The sums are built by broadcasting, with one axis for each image.
    """
    crop = table.shape[1]
    total = jnp.zeros((crop,) * len(images), jnp.float32)
    for a, b in itertools.combinations(images, 2):
        total += table[a, :, b].reshape([crop if image in (a, b) else 1 for image in images])
    return total.ravel()


def _ascend(features: Float[Array, "shot crop dim"], real: Bool[Array, " shot"]) -> Int[Array, "crop shot"]:
    """Maximises Eq. 3 in each round by projected gradient ascent. The padding must come last.

    The ascent starts from every crop of the first few images. The gradient at ω is the sum of each image's
    nearest crop. The objective is convex, so the longest step, which puts ω on the gradient itself, never
    lowers it. There is therefore no learning rate, unlike in the paper's SGD.

    An image's own pick is part of ω and so tends to be picked again, which stalls the ascent at once when
    images are few. Some steps therefore leave that pick out. Such steps can lower the objective, so the best
    choice seen is kept.
    """
    shot, crop, dim = features.shape
    flat = features.reshape(-1, dim)
    gram = jnp.matmul(flat, flat.T, precision=HIGHEST) if len(flat) <= 2 * dim else None

    def similarities(mix: Array) -> Array:
        """Returns each crop's dot product with ω, where `mix` gives ω as a weighted sum of crops."""
        rows = mix.reshape(len(mix), -1)
        if gram is not None:
            return jnp.matmul(rows, gram, precision=HIGHEST).reshape(mix.shape)
        omega = jnp.matmul(rows, flat, precision=HIGHEST)
        return jnp.matmul(omega, flat.T, precision=HIGHEST).reshape(mix.shape)

    images = min(shot, _START_IMAGES)
    starts = similarities(jnp.eye(images * crop, shot * crop, dtype=jnp.float32).reshape(-1, shot, crop))
    usable = jnp.repeat(real[:images], crop)

    own = jnp.einsum("sid,sjd->sij", features, features, precision=HIGHEST)

    def take_best(spent: Array, _: None) -> tuple[Array, Array]:
        def step(
            state: tuple[Array, Array], leave_out: Array
        ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
            chosen, products = state
            products -= leave_out * jnp.einsum("rsi,sij->rsj", chosen, own, precision=HIGHEST)
            chosen = jax.nn.one_hot(jnp.argmax(products + spent, axis=-1), crop, dtype=jnp.float32)
            products = similarities(chosen)
            agreement = jnp.where(usable, jnp.sum(chosen * products, axis=(1, 2)), -jnp.inf)
            return (chosen, products), (agreement.max(), chosen[agreement.argmax()])

        agreements, leaders = jax.lax.scan(step, (jnp.zeros_like(starts), starts), jnp.array(_LEAVE_OUT))[1]
        best = leaders[agreements.argmax()]
        return jnp.where(best > 0, -jnp.inf, spent), jnp.argmax(best, axis=-1)

    spent, picks = jax.lax.scan(take_best, jnp.zeros((shot, crop), jnp.float32), length=crop - 1)
    return jnp.concatenate([picks, jnp.argmax(spent, axis=1)[None]])
