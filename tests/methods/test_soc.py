import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsljax.core.errors import UserError
from fsljax.methods.soc import match_crops, shared_features, soc_scores, soc_weights


def unit(x):
    x = np.asarray(x, np.float64)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def episode(seed, way=3, shot=3, crop=4, dim=16, queries=6):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(way, shot, crop, dim)), rng.normal(size=(queries, crop, dim))


def brute_force(images, reference=False):
    """Eq. 1 and 2, one tuple at a time."""
    images = unit(images)
    shot, crop, _ = images.shape
    left = [list(range(crop)) for _ in range(shot)]

    def agreement(pick):
        return sum(images[a, pick[a]] @ images[b, pick[b]] for a, b in itertools.combinations(range(shot), 2))

    picks = []
    for _ in range(crop):
        picks.append(max(itertools.product(*left), key=agreement))
        for crops, taken in zip(left, picks[-1], strict=True):
            crops.remove(taken)
    omega = unit([images[range(shot), pick].mean(0) for pick in picks])
    if reference and shot > 1 and crop > 1:
        omega[-1] = omega[-2]
    return omega, np.array(picks)


def match(table, beta, reference):
    """Eq. 4 for one query and class."""
    values = []
    while table.size:
        row, column = np.unravel_index(table.argmax(), table.shape)
        values.append(table[row, column])
        table = np.delete(np.delete(table, row, 0), column, 1)
        if reference:
            values = np.maximum([*values, *sorted(np.diag(table), reverse=True)], 0)
            break
    return sum(beta**n * value for n, value in enumerate(values))


def loop_scores(classes, query, alpha=0.8, beta=0.8, reference=False):
    ranks = np.arange(query.shape[1])
    scores = np.zeros((len(query), len(classes)))
    for c, images in enumerate(classes):
        weights = alpha**ranks
        if max(map(len, classes)) == 1:
            weights = np.ones(len(ranks))
        elif len(images) == 1:
            weights = np.full(len(ranks), np.average(weights, weights=beta**ranks))
        omega = brute_force(images, reference)[0] * weights[:, None]
        scores[:, c] = [match(omega @ crops.T, beta, reference) for crops in unit(query)]
    return scores


def pad(classes, mask):
    support = np.full((*mask.shape, *classes[0].shape[1:]), np.nan)
    support[mask] = np.concatenate(classes)
    return support


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(("shot", "crop"), [(1, 4), (2, 2), (3, 4), (3, 1)])
def test_scores_follow_the_equations(shot, crop, reference):
    for seed, (alpha, beta) in enumerate([(0.8, 0.8), (1.0, 0.5), (0.6, 1.0), (0.9, 0.0)]):
        support, query = episode(seed, shot=shot, crop=crop)
        np.testing.assert_allclose(
            soc_scores(support, query, alpha=alpha, beta=beta, reference=reference),
            loop_scores(support, query, alpha, beta, reference),
            atol=1e-5,
        )


def test_exact_search_agrees_with_brute_force_at_the_papers_size():
    images = episode(0, shot=5, crop=7)[0][0]
    omega, picks = shared_features(images)
    expected_omega, expected_picks = brute_force(images)
    np.testing.assert_array_equal(picks, expected_picks)
    np.testing.assert_allclose(omega, expected_omega, atol=1e-5)


def test_iterative_search_mostly_finds_the_exact_optimum():
    classes = episode(0, way=100, shot=5, crop=7)[0]
    exact, found = (
        jax.vmap(lambda x, search=search: shared_features(x, search=search)[1])(classes)
        for search in ("exact", "iterative")
    )
    assert (exact[:, 0] == found[:, 0]).all(1).mean() > 0.9
    assert (np.sort(found, axis=1) == np.arange(7)[:, None]).all()


@pytest.mark.parametrize("dim", [32, 128])  # with and without the table of cosines
def test_twenty_shots_find_a_planted_object(dim):
    rng = np.random.default_rng(0)
    images, planted = rng.normal(size=(20, 7, dim)), rng.integers(7, size=20)
    images[range(20), planted] += 2 * rng.normal(size=dim)
    omega, picks = shared_features(images)
    np.testing.assert_array_equal(picks[0], planted)
    np.testing.assert_allclose(omega[0], unit(unit(images)[range(20), planted].sum(0)), atol=1e-5)


def test_impossible_searches_are_refused():
    images = np.ones((20, 7, 4))
    with pytest.raises(UserError, match=r"7\^20 choices.*iterative"):
        shared_features(images, search="exact")
    with pytest.raises(UserError, match="Did you mean 'exact'"):
        shared_features(images, search="exakt")


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("rows", [[[1, 1, 1], [0, 1, 0], [1, 0, 1]], [[1, 0, 0], [0, 1, 0], [0, 0, 1]]])
def test_uneven_classes_follow_the_equations(rows, reference):
    support, query = episode(1)
    mask = np.array(rows, bool)
    classes = [images[real] for images, real in zip(support, mask, strict=True)]
    np.testing.assert_allclose(
        soc_scores(pad(classes, mask), query, mask=mask, reference=reference),
        loop_scores(classes, query, reference=reference),
        atol=1e-5,
    )


@pytest.mark.parametrize("count", [1, 5, 20])  # no search, the exact one, the iterative one
def test_padding_changes_neither_the_search_nor_its_result(count):
    images = episode(2, shot=count, crop=7, dim=32)[0][0]
    mask = np.random.default_rng(0).permutation(24) < count
    omega, picks = shared_features(pad([images], mask), mask=mask)
    expected_omega, expected_picks = shared_features(images)
    np.testing.assert_allclose(omega, expected_omega, atol=1e-5)
    np.testing.assert_array_equal(picks[:, mask], expected_picks)
    assert (picks[:, ~mask] == -1).all()


def test_equal_cosines_favour_no_class_size():
    mask = np.tri(3, dtype=bool)
    scores = soc_scores(np.ones((3, 3, 4, 16)), np.ones((6, 4, 16)), mask=mask, reference=False)
    np.testing.assert_allclose(scores, sum(0.64**n for n in range(4)), rtol=1e-5)


def test_the_two_steps_give_the_scores_and_the_deciding_pair():
    support, query = episode(3)
    omega = np.stack([brute_force(images)[0] for images in support])
    matches = match_crops(omega, soc_weights(np.full(3, 3), 4), query)
    np.testing.assert_allclose(matches.scores, loop_scores(support, query), atol=1e-5)
    table = np.einsum("j,wjd,qid->qwji", 0.8 ** np.arange(4), omega, unit(query))
    first = table.reshape(6, 3, -1).argmax(-1)
    np.testing.assert_array_equal(matches.omega_index, first // 4)
    np.testing.assert_array_equal(matches.query_crop, first % 4)


def test_scale_and_order_do_not_matter():
    support, query = episode(4)
    rng = np.random.default_rng(0)
    moved_support = (support * rng.uniform(1e-3, 1e3, (3, 3, 4, 1)))[::-1, ::-1, ::-1]
    moved_query = (query * rng.uniform(1e-3, 1e3, (6, 4, 1)))[::-1, ::-1]
    moved = soc_scores(moved_support, moved_query)
    np.testing.assert_allclose(moved[::-1, ::-1], soc_scores(support, query), atol=1e-5)


def test_episodes_and_factors_can_be_mapped():
    supports, queries = map(np.stack, zip(episode(5), episode(6), strict=True))
    factors = jnp.array([0.5, 0.9])
    scores = jax.jit(jax.vmap(lambda s, q, f: soc_scores(s, q, alpha=f, beta=f)))(supports, queries, factors)
    for found, support, query, factor in zip(scores, supports, queries, factors.tolist(), strict=True):
        np.testing.assert_allclose(found, loop_scores(support, query, factor, factor), atol=1e-5)


def test_classes_taken_in_blocks_score_the_same(monkeypatch):
    monkeypatch.setattr("fsljax.methods.blocks._BLOCK_FLOATS", 200)
    support, query = episode(7, way=5, shot=2)
    np.testing.assert_allclose(soc_scores(support, query), loop_scores(support, query), atol=1e-5)


def test_a_thousand_classes_fit_in_memory():
    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1000, 5, 7, 640), (15000, 7, 640)])
    assert soc_scores.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**30
