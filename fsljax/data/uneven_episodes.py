"""Episodes whose classes differ in size. Episode n depends on the seed and n alone."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from fsljax.core.errors import UserError
from fsljax.data.episodes import FlatEpisodes, Sampler

logger = logging.getLogger(__name__)

Counts = Int[np.ndarray, " way"]
# From the size of every class: an episode's classes, and the shots and queries of each.
Plan = Callable[[np.random.Generator, Int[np.ndarray, " class"]], tuple[Counts, Counts, Counts]]

_STREAM = 2  # Sets these random numbers apart from those of the crops and of balanced episodes.
# Meta-Dataset's bounds.
_MIN_WAY, _MAX_WAY, _MAX_QUERIES, _MAX_SUPPORT, _MAX_CONTRIBUTION = 5, 50, 10, 500, 100
MOST_IMAGES = _MAX_SUPPORT + _MAX_WAY * _MAX_QUERIES  # Of one such episode.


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
) -> FlatEpisodes:
    """A balanced support, and `way * queries` queries in Dirichlet shares (Veilleux et al. 2021).

    A class may get none. Unlike in the authors' code, no query is in the support.
    """
    if not 0 < concentration < np.inf:
        raise UserError(f"The Dirichlet concentration must be a number above 0, not {concentration}.")

    def plan(rng: np.random.Generator, sizes: Int[np.ndarray, " class"]) -> tuple[Counts, Counts, Counts]:
        chosen = rng.choice(len(sizes), way, replace=False)
        shares = rng.dirichlet(np.full(way, concentration))
        return chosen, np.full(way, shot), share_out(shares, way * queries, sizes[chosen] - shot)

    sampler = Sampler(labels, classes, way, shot + queries, what, digests)
    episodes = _sample(sampler, plan, count, seed, repeat, shot)
    totals = (episodes.query_labels >= 0).sum(1)
    if short := np.count_nonzero(totals < way * queries):
        logger.warning(
            "In %d of %d episodes, a class of %s is too small for its share of the %d queries. Those keep "
            "their shares and have fewer queries, which leaves %.1f on average.",
            *(short, count, what, way * queries, totals.mean()),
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
) -> FlatEpisodes:
    """Meta-Dataset's ways and shots (Triantafillou et al. 2020, section 3.2).

    Classes are drawn uniformly, as it does for every source but ImageNet and Omniglot.
    """

    def plan(rng: np.random.Generator, sizes: Int[np.ndarray, " class"]) -> tuple[Counts, Counts, Counts]:
        way = rng.integers(_MIN_WAY, min(_MAX_WAY, len(sizes)), endpoint=True)
        chosen = rng.choice(len(sizes), way, replace=False)
        return chosen, *variable_counts(sizes[chosen], rng.random(), 2 ** rng.uniform(-1, 1, way))

    return _sample(Sampler(labels, classes, _MIN_WAY, 2, what, digests), plan, count, seed, repeat, None)


def share_out(shares: Float[np.ndarray, " way"], total: int, limits: Counts) -> Counts:
    """Whole numbers in these shares, by largest remainder. The total shrinks to fit the limits."""
    total = min(total, int((limits / np.maximum(shares, 1e-12)).min()))
    remainders, counts = np.modf(shares * total)
    counts[np.argsort(-remainders, kind="stable")[: total - int(counts.sum())]] += 1
    return counts.astype(int)


def variable_counts(sizes: Counts, beta: float, weights: Float[np.ndarray, " way"]) -> tuple[Counts, Counts]:
    """The shots and queries of classes with these numbers of images."""
    queries = min(_MAX_QUERIES, sizes.min() // 2)
    left = sizes - queries
    support = min(_MAX_SUPPORT, (beta * np.minimum(left, _MAX_CONTRIBUTION) + 1).astype(int).sum())
    shares = sizes * weights / (sizes * weights).sum()
    return np.minimum((shares * (support - len(sizes))).astype(int) + 1, left), np.full(len(sizes), queries)


def _sample(
    sampler: Sampler, plan: Plan, count: int, seed: int, repeat: int, shot: int | None
) -> FlatEpisodes:
    pool, support, query = sampler.distinct, [], []
    for n in range(count):
        rng = np.random.default_rng([seed, repeat, n, _STREAM])
        chosen, shots, queries = plan(rng, pool.counts)
        drawn = [
            pool.order[pool.starts[c] + rng.choice(pool.counts[c], size, replace=False)]
            for c, size in zip(chosen, shots + queries, strict=True)
        ]
        support.append(_rows([images[:k] for images, k in zip(drawn, shots, strict=True)]))
        query.append(_rows([images[k:] for images, k in zip(drawn, shots, strict=True)]))
    return FlatEpisodes(*_padded(support), *_padded(query), shot)


def _rows(by_class: Sequence[Int[np.ndarray, " image"]]) -> Int[np.ndarray, "2 row"]:
    """Each image's index, above its label."""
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
