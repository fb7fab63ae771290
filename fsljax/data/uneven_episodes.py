"""Samples episodes whose classes differ in size. Episode n does not depend on how many are drawn."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from fsljax.core.errors import UserError
from fsljax.data.episodes import Episodes, Sampler

logger = logging.getLogger(__name__)

Counts = Int[np.ndarray, " way"]
# A plan takes the size of every class. It returns one episode's classes, and the shots and queries of each.
SizeSampler = Callable[[np.random.Generator, Int[np.ndarray, " class"]], tuple[Counts, Counts, Counts]]

_STREAM = 2  # Separates these random numbers from those of the crops and of balanced episodes.
# These bounds are Meta-Dataset's.
_MIN_WAY, _MAX_WAY = 5, 50
_MAX_QUERIES = 10  # Per class.
_MAX_SUPPORT = 500  # Per episode.
_MAX_CONTRIBUTION = 100  # The most images of one class that count towards the size of the support set.
MOST_IMAGES = _MAX_SUPPORT + _MAX_WAY * _MAX_QUERIES  # The size of the largest possible episode.


def sample_imbalanced(
    labels: Int[np.ndarray, " image"],
    classes: Sequence[str],
    *,
    way: int,
    shot: int,
    queries: int,
    count: int,
    concentration: float = 2.0,
    seed: int = 0,
    repeat: int = 0,
    what: str = "the data",
    digests: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Episodes:
    """Samples episodes with a balanced support set and imbalanced queries (Veilleux et al. 2021).

    The `way * queries` queries are divided among the classes in proportions drawn from a Dirichlet
    distribution, so a class may get none. Unlike in the authors' code, no query is also in the support set.
    """
    if not 0 < concentration < np.inf:
        raise UserError(f"The Dirichlet concentration must be a number above 0, not {concentration}.")

    def plan(rng: np.random.Generator, sizes: Int[np.ndarray, " class"]) -> tuple[Counts, Counts, Counts]:
        chosen = rng.choice(len(sizes), way, replace=False)
        shares = rng.dirichlet(np.full(way, concentration))
        return chosen, np.full(way, shot), share_out(shares, way * queries, sizes[chosen] - shot)

    sampler = Sampler(labels, classes, way, shot + queries, what, digests)
    episodes = _sample(sampler, plan, count, seed, repeat, shot, groups)
    totals = (episodes.query_labels >= 0).sum(1)
    if short := np.count_nonzero(totals < way * queries):
        logger.warning(
            "In %d of %d episodes, a class of %s is too small for its share of the %d queries. Those "
            "episodes have fewer queries, which leaves %.1f on average.",
            short,
            count,
            what,
            way * queries,
            totals.mean(),
        )
    return episodes


def sample_variable(
    labels: Int[np.ndarray, " image"],
    classes: Sequence[str],
    *,
    count: int,
    seed: int = 0,
    repeat: int = 0,
    what: str = "the data",
    digests: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Episodes:
    """Samples episodes with Meta-Dataset's variable ways and shots (Triantafillou et al. 2020, section 3.2).

    Classes are drawn uniformly, as Meta-Dataset does for every source except ImageNet and Omniglot.
    """

    def plan(rng: np.random.Generator, sizes: Int[np.ndarray, " class"]) -> tuple[Counts, Counts, Counts]:
        way = rng.integers(_MIN_WAY, min(_MAX_WAY, len(sizes)), endpoint=True)
        chosen = rng.choice(len(sizes), way, replace=False)
        return chosen, *variable_counts(sizes[chosen], rng.random(), 2 ** rng.uniform(-1, 1, way))

    sampler = Sampler(labels, classes, way=_MIN_WAY, images=2, what=what, digests=digests)
    return _sample(sampler, plan, count, seed, repeat, shot=None, groups=groups)


def share_out(shares: Float[np.ndarray, " way"], total: int, limits: Counts) -> Counts:
    """Divides `total` into integers proportional to `shares`, by the largest remainder method.

    The total is lowered first if a part would otherwise exceed its limit.
    """
    total = min(total, int((limits / np.maximum(shares, 1e-12)).min()))
    remainders, counts = np.modf(shares * total)
    counts[np.argsort(-remainders, kind="stable")[: total - int(counts.sum())]] += 1
    return counts.astype(int)


def variable_counts(sizes: Counts, beta: float, weights: Float[np.ndarray, " way"]) -> tuple[Counts, Counts]:
    """Returns Meta-Dataset's numbers of shots and of queries for classes with `sizes` images.

    `beta`, between 0 and 1, scales the size of the support set. Each class's share of that set is
    proportional to its size times its weight.
    """
    queries = min(_MAX_QUERIES, sizes.min() // 2)
    left = sizes - queries
    support = min(_MAX_SUPPORT, (beta * np.minimum(left, _MAX_CONTRIBUTION) + 1).astype(int).sum())
    shares = sizes * weights / (sizes * weights).sum()
    return np.minimum((shares * (support - len(sizes))).astype(int) + 1, left), np.full(len(sizes), queries)


def _sample(
    sampler: Sampler,
    plan: SizeSampler,
    count: int,
    seed: int,
    repeat: int,
    shot: int | None,
    groups: np.ndarray | None,
) -> Episodes:
    """Draws the episodes that `plan` sizes. One with a group of near copies on both sides is drawn again."""
    sides = sampler.sides(groups, shot or 1)
    pool, support, query = sampler.distinct, [], []
    for n in range(count):
        rng = np.random.default_rng([seed, repeat, n, _STREAM])
        chosen, shots, queries = plan(rng, pool.counts)
        drawn = [
            pool.order[pool.starts[c] + rng.choice(pool.counts[c], size, replace=False)]
            for c, size in zip(chosen, shots + queries, strict=True)
        ]
        shown = _rows([images[:k] for images, k in zip(drawn, shots, strict=True)])
        asked = _rows([images[k:] for images, k in zip(drawn, shots, strict=True)])
        if sides and sides.straddled(shown[:1], asked[:1])[0]:
            pools = [pool.members[c] for c in chosen]
            shown, asked = map(_rows, sides.draw(rng, pools, shots.tolist(), queries.tolist()))
        support.append(shown)
        query.append(asked)
    support_indices, support_labels = _padded(support)
    query_indices, query_labels = _padded(query)
    return Episodes(support_indices, support_labels, query_indices, query_labels, shot)


def _rows(by_class: Sequence[Int[np.ndarray, " image"]]) -> Int[np.ndarray, "2 row"]:
    """Returns an array whose first row holds the images' indices and whose second holds their labels."""
    labels = np.arange(len(by_class)).repeat([len(images) for images in by_class])
    return np.array([np.concatenate(by_class), labels], np.int32)


def _padded(
    episodes: Sequence[Int[np.ndarray, "2 row"]],
) -> tuple[Int[np.ndarray, "episode row"], Int[np.ndarray, "episode row"]]:
    shape = len(episodes), max(rows.shape[1] for rows in episodes)
    indices, labels = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    for n, rows in enumerate(episodes):
        indices[n, : rows.shape[1]], labels[n, : rows.shape[1]] = rows
    return indices, labels
