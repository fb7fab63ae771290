import numpy as np
import pytest
from scipy import special

from fsljax.classifier.fit import Fit
from fsljax.classifier.photos import Photos
from fsljax.learners import Rows
from fsljax.learners.prototypes import Prototypes
from fsljax.methods.sphere import unit

DIM = 16


def clusters(sizes, spread, seed=0, views=1):
    """The class means are the same for every seed."""
    means = np.random.default_rng(1000).normal(size=(len(sizes), 1, DIM))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), views, DIM))
    return (means[labels] + spread * noise).astype(np.float32), labels


def rows_of(features):
    return Rows.of(features, readouts=[features.mean(1)])


def photos_of(features, labels, digests=None):
    digests = np.arange(len(labels), dtype=np.uint64) if digests is None else digests
    names = [f"{label:04}" for label in labels]
    return Photos(names, names, digests, rows_of(features), [b""] * len(labels))


def test_cross_validation_holds_out_copies_together_and_spares_lone_photos():
    features, labels = clusters([3, 2, 1], 1.0)
    features[1] = features[0]
    photos = photos_of(features, labels, np.array([7, 7, 8, 9, 10, 11], np.uint64))
    held, x = Fit(Prototypes(), photos).held_out, unit(features[:, 0])
    assert held.rows.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(held.scores[[0, 1, 3]], x[[0, 1, 3]] @ x[[2, 4, 5]].T, atol=1e-5)
    np.testing.assert_allclose(held.scores[[2, 4]], x[[2, 4]] @ x[[0, 3, 5]].T, atol=1e-5)


@pytest.mark.parametrize("spread", [0.8, 1.6])
def test_scores_are_as_sure_as_they_are_right(spread):
    fit = Fit(Prototypes(), photos_of(*clusters([20] * 10, spread)))
    queries, labels = clusters([200] * 10, spread, 1)
    scores = special.softmax(fit.scale * fit.fitted(Rows.of(queries)).scores, axis=1)
    assert scores.max(1).mean() == pytest.approx((scores.argmax(1) == labels).mean(), abs=0.06)


def test_the_automatic_threshold_keeps_95_percent_of_new_photos():
    photos, queries = photos_of(*clusters([60] * 10, 0.5)), clusters([300] * 10, 0.5, 1)[0]
    nearest = (unit(queries[:, 0]) @ unit(photos.class_sums).T).max(1)
    assert (nearest >= Fit(Prototypes(), photos).least_familiarity("auto")).mean() == pytest.approx(
        0.95, abs=0.025
    )
