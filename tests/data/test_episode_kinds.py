"""The flat view of episodes, copies of an image, and episodes with uneven classes."""

import hashlib
import math

import numpy as np
import pytest
from scipy import stats

from fsljax.core.errors import UserError
from fsljax.data.episodes import sample_episodes
from fsljax.data.uneven_episodes import sample_imbalanced, sample_variable, share_out, variable_counts

SHAPE = {"way": 3, "shot": 2, "queries": 3}
KINDS = {
    "balanced": lambda *data, **more: sample_episodes(*data, **SHAPE, **more),
    "imbalanced": lambda *data, **more: sample_imbalanced(*data, **SHAPE, **more),
    "variable": sample_variable,
}


def classes_of(sizes):
    labels = np.random.default_rng(0).permutation(np.arange(len(sizes)).repeat(sizes))
    return labels, [f"class {n}" for n in range(len(sizes))]


def unpadded(episodes):
    """Each episode as (support, its labels, query, its labels)."""
    for n in range(len(episodes)):
        parts = []
        for rows, labels in (
            (episodes.support, episodes.support_labels),
            (episodes.query, episodes.query_labels),
        ):
            real = int((labels[n] >= 0).sum())
            assert (labels[n, real:] == -1).all() and not rows[n, real:].any()
            parts += [rows[n, :real].tolist(), labels[n, :real].tolist()]
        yield parts


@pytest.mark.parametrize("kind", KINDS)
def test_flat_rows_are_sorted_and_labelled_by_their_class(kind):
    labels, classes = classes_of([6, 9, 30, 12, 7, 25, 8])
    episodes, ways = KINDS[kind](labels, classes, count=40), []
    for support, support_labels, query, query_labels in unpadded(episodes):
        assert support_labels == sorted(support_labels) and query_labels == sorted(query_labels)
        ways.append(len(set(support_labels)))
        pairs = set(zip(support_labels + query_labels, labels[support + query], strict=True))
        assert sorted(label for label, _ in pairs) == list(range(ways[-1]))
        assert len({true for _, true in pairs}) == ways[-1]
        assert len(set(support + query)) == len(support + query)
    assert episodes.way == max(ways)


@pytest.mark.parametrize("kind", KINDS)
def test_an_episode_depends_on_the_seed_and_its_number_alone(kind):
    data, digests = classes_of([12] * 8), np.arange(96) % 90
    few, many = (list(unpadded(KINDS[kind](*data, count=n, digests=digests))) for n in (3, 30))
    assert few == many[:3]
    for other in {"seed": 1}, {"repeat": 1}:
        assert list(unpadded(KINDS[kind](*data, count=3, digests=digests, **other))) != few


@pytest.mark.parametrize(("disjoint", "expected"), [(False, "7b70af0e3050"), (True, "cf99419d3d2f")])
@pytest.mark.parametrize("digests", [None, np.arange(97, dtype=np.uint64)[::-1] << 57])
def test_without_copies_a_seed_gives_the_episodes_of_format_1_results(disjoint, expected, digests):
    data = classes_of([6, 9, 30, 12, 7, 25, 8])
    episodes = sample_episodes(*data, **SHAPE, count=300, seed=3, disjoint=disjoint, digests=digests)
    assert hashlib.sha256(episodes.indices.tobytes()).hexdigest()[:12] == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_no_episode_holds_an_image_and_its_copy(kind, seed):
    labels, classes = classes_of([30] * 6)
    digests = np.random.default_rng(seed).integers(150, size=len(labels)).astype(np.uint64)
    for support, _, query, _ in unpadded(KINDS[kind](labels, classes, count=60, digests=digests)):
        assert len(set(digests[support + query])) == len(support + query)


def test_disjoint_episodes_share_no_copy():
    labels, classes = classes_of([30] * 6)
    digests = np.arange(180) % 120
    used = digests[
        sample_episodes(labels, classes, **SHAPE, count=99, disjoint=True, digests=digests).indices
    ]
    assert len(np.unique(used)) == used.size > 30


def test_only_the_episodes_that_met_a_copy_change():
    data, digests = classes_of([8] * 4), np.arange(32) % 31
    before, after = (sample_episodes(*data, **SHAPE, count=300, digests=d).indices for d in (None, digests))
    met = [{0, 31} <= set(episode.ravel()) for episode in before]
    assert any(met) and (before != after).any((1, 2)).tolist() == met


def test_copies_do_not_make_a_class_large_enough():
    labels = np.arange(3).repeat(8)
    with pytest.raises(UserError, match=r"'a' \(4, not counting 4 copies\)"):
        sample_episodes(labels, "abc", **SHAPE, count=1, digests=np.arange(24) // 2)


def test_an_image_with_two_labels_stays_in_the_class_that_needs_it():
    labels, digests = np.arange(3).repeat([6, 5, 5]), np.array([15, *range(1, 16)])
    assert 0 not in sample_episodes(labels, "abc", **SHAPE, count=50, digests=digests).indices


def rounded_and_corrected(shares, total):
    exact = [share * total for share in shares]
    counts = [round(value) for value in exact]
    while excess := sum(counts) - total:
        step = 1 if excess < 0 else -1
        movable = [c for c in range(len(counts)) if (exact[c] - counts[c]) * step > 0]
        counts[min(movable, key=lambda c: abs(exact[c] % 1 - 0.5))] += step
    return counts


def test_shares_are_rounded_as_published_and_shrink_together():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shares = rng.dirichlet([2] * rng.integers(2, 12))
        assert share_out(shares, 75, np.full(len(shares), 75)).tolist() == rounded_and_corrected(shares, 75)
        limits = rng.integers(5, 40, len(shares))
        total = max(n for n in range(76) if (shares * n <= limits).all())
        counts = share_out(shares, 75, limits)
        assert counts.tolist() == rounded_and_corrected(shares, total) and (counts <= limits).all()


@pytest.mark.parametrize("concentration", [0.5, 2])
def test_queries_follow_the_dirichlet_distribution(concentration, caplog):
    shape = {"way": 5, "shot": 2, "queries": 15, "concentration": concentration}
    episodes = sample_imbalanced(*classes_of([80] * 6), **shape, count=500)
    assert (episodes.support_labels == np.arange(5).repeat(2)).all()
    assert episodes.query.shape == (500, 75) and (episodes.query_labels >= 0).all() and not caplog.text
    counts = (episodes.query_labels[..., None] == np.arange(5)).sum(1)
    assert np.std(counts / 75) == pytest.approx(stats.beta(concentration, 4 * concentration).std(), rel=0.05)


def test_episodes_with_fewer_queries_than_asked_are_reported(caplog):
    episodes = sample_imbalanced(*classes_of([6] * 4), **SHAPE, count=20)
    assert f"In {((episodes.query_labels >= 0).sum(1) < 9).sum()} of 20 episodes" in caplog.text
    with pytest.raises(UserError, match="above 0"):
        sample_imbalanced(*classes_of([6] * 4), **SHAPE, count=20, concentration=0)


def meta_dataset(sizes, beta, alphas):
    queries = min(10, *(size // 2 for size in sizes))
    support = min(500, sum(math.floor(beta * min(100, size - queries) + 1) for size in sizes))
    masses = [size * math.exp(alpha) for size, alpha in zip(sizes, alphas, strict=True)]
    wanted = [math.floor(mass / sum(masses) * (support - len(sizes))) + 1 for mass in masses]
    return [min(shots, size - queries) for shots, size in zip(wanted, sizes, strict=True)], queries


def test_variable_counts_are_meta_datasets():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes = rng.integers(rng.integers(2, 30), rng.choice([31, 400]), rng.integers(5, 51))
        beta, alphas = rng.random(), rng.uniform(-math.log(2), math.log(2), len(sizes))
        shots, queries = variable_counts(sizes, beta, np.exp(alphas))
        assert (shots.tolist(), *set(queries)) == meta_dataset(sizes.tolist(), beta, alphas)


def test_variable_episodes_are_distributed_as_meta_datasets():
    rng = np.random.default_rng(1)
    sizes, plain = rng.integers(8, 60, 55).tolist(), []
    for _ in range(400):
        chosen = rng.permutation(sizes)[: rng.integers(5, 51)].tolist()
        shots, queries = meta_dataset(chosen, rng.random(), rng.uniform(-0.693, 0.693, len(chosen)))
        plain.append((len(chosen), sum(shots), max(shots) / np.mean(shots), queries))
    ours = [
        (max(s) + 1, len(s), np.bincount(s).max() / np.bincount(s).mean(), q.count(0))
        for _, s, _, q in unpadded(sample_variable(*classes_of(sizes), count=400))
    ]
    assert (min(ours)[0], max(ours)[0]) == (5, 50)
    assert (stats.ks_2samp(ours, plain, method="asymp").pvalue > 0.01).all()
