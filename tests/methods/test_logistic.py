import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from fsljax.methods import logistic_scores


@pytest.mark.parametrize(("way", "dim"), [(5, 64), (2, 6)])  # fewer images than dimensions, and more
@pytest.mark.parametrize("c", [0.1, 1.0, 100.0])
def test_probabilities_match_scikit_learn(way, dim, c):
    rng = np.random.default_rng(0)
    support = np.abs(rng.normal(size=(way, 5, dim)) + rng.normal(size=(way, 1, dim)))
    support[0, 1] = support[0, 0]
    query = np.abs(rng.normal(size=(6, dim)))
    for mask in np.ones((way, 5), bool), np.tri(way, 5, dtype=bool):
        model = LogisticRegression(C=2 * c if way == 2 else c, tol=1e-10, max_iter=10_000)
        model.fit(normalize(support[mask]), mask.nonzero()[0])
        found = logistic_scores(support, query, mask=mask, c=c)
        np.testing.assert_allclose(found, model.predict_log_proba(normalize(query)), atol=1e-3)
