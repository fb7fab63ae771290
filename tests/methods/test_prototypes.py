import jax
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from fsljax.methods import euclidean_scores, prototype_scores

rng = np.random.default_rng(0)
SUPPORT = rng.normal(size=(3, 4, 8)) * rng.uniform(0.1, 10, (3, 4, 1))
QUERY = 5 * rng.normal(size=(6, 8))
MEANS = [normalize(images).mean(0) for images in SUPPORT]


def test_prototypes_give_the_cosine_to_the_mean_unit_feature():
    found = jax.jit(prototype_scores)(SUPPORT, QUERY)
    np.testing.assert_allclose(found, 1 - cdist(QUERY, MEANS, "cosine"), atol=1e-6)


def test_euclidean_scores_leave_the_mean_unnormalised():
    found = jax.jit(euclidean_scores)(SUPPORT, QUERY)
    np.testing.assert_allclose(found, -cdist(normalize(QUERY), MEANS, "sqeuclidean"), atol=1e-6)
