import jax
import numpy as np
import pytest
from sklearn.cluster import KMeans

from fsljax.core.errors import UserError
from fsljax.methods.kmeans import _lloyd, kmeans

KEY = jax.random.key(0)


def blobs(seed, spread=1.0, n=600):
    rng = np.random.default_rng(seed)
    centres = spread * rng.normal(size=(8, 12))
    return (centres[rng.integers(8, size=n)] + rng.normal(size=(n, 12))).astype(np.float32)


@pytest.mark.parametrize("spread", [0.0, 1.0, 5.0])
def test_inertia_matches_scikit_learn(spread):
    points = blobs(0, spread)
    expected = KMeans(5, n_init=10, random_state=0).fit(points).inertia_
    assert kmeans(points, KEY, clusters=5).inertia == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("offset", [0.0, 1000.0])
def test_the_result_is_a_fixed_point(offset):
    points = blobs(1) + offset
    centroids, labels, inertia = map(np.asarray, kmeans(points, KEY, clusters=5))
    distances = ((points[:, None].astype(float) - centroids) ** 2).sum(-1)
    np.testing.assert_array_equal(labels, distances.argmin(1))
    np.testing.assert_allclose(centroids, [points[labels == c].mean(0, float) for c in range(5)], atol=0.02)
    assert inertia == pytest.approx(distances.min(1).sum(), rel=1e-4)


def lloyd(points, seeds):
    points, seeds = jax.numpy.asarray(points), jax.numpy.asarray(seeds)
    real = jax.numpy.ones(len(points), bool)
    return jax.jit(_lloyd)(points, (points**2).sum(1), real, seeds, 1e-4 * points.var(0).mean())


def test_every_restart_ends_where_scikit_learn_does_from_the_same_seeds():
    points = blobs(2)
    seeds = points[:50].reshape(10, 5, -1)
    expected = [KMeans(5, init=start, n_init=1).fit(points).cluster_centers_ for start in seeds]
    np.testing.assert_allclose(lloyd(points, seeds), expected, atol=1e-4)


def test_empty_clusters_are_refilled():
    points = blobs(2)
    seeds = points[:50].reshape(10, 5, -1).copy()
    seeds[:, 2:] += 100
    for centroids in np.asarray(lloyd(points, seeds)):
        assert len(set(((points[:, None] - centroids) ** 2).sum(-1).argmin(1))) == 5


def test_seeding_finds_small_distant_clusters():
    points = blobs(3, spread=0.0)
    points[:4] += 1000 * np.eye(4, 12)
    assert sorted(np.bincount(kmeans(points, KEY, clusters=5).labels)) == [1, 1, 1, 1, 596]


@pytest.mark.parametrize("distinct", [1, 3])
def test_fewer_distinct_points_than_clusters(distinct):
    points = blobs(4)[np.arange(600) % distinct]
    centroids, labels, inertia = kmeans(points, KEY, clusters=5)
    assert np.isfinite(centroids).all()
    np.testing.assert_allclose(centroids[labels], points, atol=1e-4)
    assert inertia < 0.05


def test_padding_changes_nothing():
    for seed in range(4):
        points = blobs(seed)
        mask = np.random.default_rng(seed).permutation(900) < 600
        padded = np.full((900, 12), np.nan, np.float32)
        padded[mask] = points
        found, expected = kmeans(padded, KEY, clusters=5, mask=mask), kmeans(points, KEY, clusters=5)
        np.testing.assert_array_equal(found.labels[mask], expected.labels)
        np.testing.assert_allclose(found.centroids, expected.centroids, atol=1e-5)
        assert (found.labels[~mask] == -1).all()


def test_mapped_problems_stop_independently():
    problems = np.stack([blobs(5, 5.0), blobs(6, 1.0)])
    found = jax.jit(jax.vmap(lambda points: kmeans(points, KEY, clusters=5)))(problems)
    for labels, points in zip(found.labels, problems, strict=True):
        np.testing.assert_array_equal(labels, kmeans(points, KEY, clusters=5).labels)


def test_no_clusters_is_refused():
    with pytest.raises(UserError, match="at least one cluster"):
        kmeans(blobs(0), KEY, clusters=0)
