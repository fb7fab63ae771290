import jax
import numpy as np
from scipy.stats import zscore
from sklearn.preprocessing import normalize

from fsljax.methods import power_transform, simpleshot, z_normalize

FEATURES = np.random.default_rng(0).normal(0.5, 2, (6, 10))


def test_simpleshot_centres_then_normalises_and_keeps_padding():
    mean = FEATURES.mean(0)
    found = jax.jit(simpleshot)(np.vstack([FEATURES, np.zeros(10), mean]), mean)
    np.testing.assert_allclose(found[:6], normalize(FEATURES - mean), atol=1e-6)
    np.testing.assert_array_equal(found[6:], 0)


def test_zn_is_each_features_z_score_and_zero_for_a_constant():
    found = jax.jit(z_normalize)(np.vstack([FEATURES, np.zeros(10), np.full(10, 0.7)]))
    np.testing.assert_allclose(found[:6], zscore(FEATURES, axis=1), atol=1e-5)
    np.testing.assert_array_equal(found[6:], 0)


def test_the_power_transform_keeps_signs():
    np.testing.assert_allclose(power_transform(np.abs(FEATURES)), np.abs(FEATURES) ** 0.7, rtol=1e-5)
    np.testing.assert_allclose(power_transform(np.array([-4.0, 0, 9]), 0.5), [-2, 0, 3], rtol=1e-6)
