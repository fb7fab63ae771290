import jax
import numpy as np
import pytest

from fsljax.methods import mean_centroid, remove_projection, task_centroid


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def task(seed, offset=1.0):
    """A support and a bank of arbitrary lengths. With no offset, half of the cosines are negative."""
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(n, 16)) + offset) * rng.uniform(0.1, 10, (n, 1)) for n in (6, 203)]


def by_sorting(support, base, k, p=0.5):
    """Eq. 2 to 5."""
    cosine = unit(base) @ unit(unit(support).mean(0))
    nearest = [i for i in np.argsort(-cosine)[:k] if cosine[i] > 0]
    weight = cosine[nearest] ** p
    return unit(weight / weight.sum() @ unit(base)[nearest])


@pytest.mark.parametrize("offset", [1.0, 0.0])
@pytest.mark.parametrize("k", [1, 2, 50, 202, 203, 10_000])
def test_the_centroid_follows_the_equations(k, offset):
    for seed, p in enumerate([0.5, 0.0, 1.0, 60.0]):
        support, base = task(seed, offset)
        found = task_centroid(support, base, k=k, p=p)
        np.testing.assert_allclose(found, by_sorting(support, base, k, p), atol=1e-5)


@pytest.mark.parametrize(("sign", "k"), [(-1, 50), (0, 50), (1, 0)])
def test_with_no_neighbour_the_centroid_is_the_supports(sign, k):
    support, base = map(np.abs, task(0))
    expected = unit(unit(support).mean(0))
    np.testing.assert_allclose(task_centroid(support, sign * base, k=k, p=0.5), expected, atol=1e-6)
    np.testing.assert_allclose(mean_centroid(support), expected, atol=1e-6)


def test_every_tie_is_kept():
    support, base = np.zeros((6, 16)), np.zeros((203, 16))
    support[:, 0], base[:3, 0], base[:3, 1:4] = 1, 1, np.eye(3)
    np.testing.assert_allclose(task_centroid(support, base, k=1, p=0.5), unit(base.sum(0)), atol=1e-6)


def test_zero_rows_are_padding():
    support, base = task(1, offset=0.0)
    support[4:], base[::2] = 0, 0
    found = task_centroid(support, base, k=150, p=0.0)
    np.testing.assert_allclose(found, by_sorting(support[:4], base[1::2], 150, 0), atol=1e-5)


def test_episodes_and_k_can_be_mapped_together():
    supports, base, ks = np.stack([task(2)[0], task(3)[0]]), task(4)[1], np.array([1, 30, 500])
    over_k = jax.vmap(lambda support, k: task_centroid(support, base, k=k), (None, 0))
    found = jax.jit(jax.vmap(over_k, (0, None)))(supports, ks)
    np.testing.assert_allclose(found, [[by_sorting(s, base, k) for k in ks] for s in supports], atol=1e-5)


def test_the_centroid_has_a_gradient():
    support, base = task(5, offset=0.0)
    step = 1e-6 * np.random.default_rng(0).normal(size=support.shape)
    gradient = jax.jit(jax.grad(lambda s: task_centroid(s, base, k=50)[0]))(support)
    change = by_sorting(support + step, base, 50)[0] - by_sorting(support, base, 50)[0]
    assert np.sum(gradient * step) == pytest.approx(change, rel=1e-2)


@pytest.mark.parametrize("renormalize", [True, False])
def test_removal_follows_the_equation(renormalize):
    features, (centroid, *_) = task(6)
    rest = unit(features) - np.outer(unit(features) @ unit(centroid), unit(centroid))
    found = remove_projection(features.reshape(2, 3, 16), centroid, renormalize=renormalize)
    np.testing.assert_allclose(found.reshape(6, 16), unit(rest) if renormalize else rest, atol=1e-6)


def test_a_parallel_or_zero_feature_gives_zero():
    for centroid in task(7)[0]:
        features = np.outer([1, -1, 3.7, 1e-4, 1e4, 0], centroid).reshape(2, 3, 16)
        np.testing.assert_array_equal(remove_projection(features, centroid), 0)


def test_a_zero_centroid_removes_nothing():
    features = task(8)[0].reshape(2, 3, 16)
    np.testing.assert_allclose(remove_projection(features, np.zeros(16)), unit(features), atol=1e-6)
