import numpy as np
import pytest
from scipy import special

from fsljax.classifier import calibration
from fsljax.classifier.calibration import calibrate
from fsljax.classifier.cross_validation import LabelledRows, cross_validate
from fsljax.learners import Rows
from fsljax.learners.adapt import Adapt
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


def calibrated(learner, features, labels):
    return calibrate(learner, rows_of(features), labels)


def test_cross_validation_holds_out_copies_together_and_spares_lone_photos():
    features, labels = clusters([3, 2, 1], 1.0)
    features[2] = features[0]
    support, x = LabelledRows(rows_of(features), labels, np.array([7, 8, 7, 9, 10, 11])), unit(features[:, 0])
    first, second = cross_validate(Prototypes(), support)
    assert (first.photos.tolist(), second.photos.tolist()) == ([0, 2, 3], [1, 4])
    np.testing.assert_allclose(first.scores, x[[0, 2, 3]] @ x[[1, 4, 5]].T, atol=1e-5)
    np.testing.assert_allclose(second.scores, x[[1, 4]] @ x[[0, 3, 5]].T, atol=1e-5)
    nearest = (unit(np.stack([x[1], x[3] + x[4], x[5]])) @ x[0]).max()
    np.testing.assert_allclose(first.familiarity[:2], nearest, atol=1e-5)


@pytest.mark.parametrize("spread", [0.8, 1.6])
def test_scores_are_as_sure_as_they_are_right(spread):
    fit = calibrated(Prototypes(), *clusters([20] * 10, spread))
    queries, labels = clusters([200] * 10, spread, 1)
    scores = special.softmax(fit.inverse_temperature * fit.fitted(Rows.of(queries)).scores, axis=1)
    assert scores.max(1).mean() == pytest.approx((scores.argmax(1) == labels).mean(), abs=0.06)


def test_the_automatic_threshold_keeps_95_percent_of_new_photos():
    (features, labels), queries = clusters([60] * 10, 0.5), clusters([300] * 10, 0.5, 1)[0]
    means = unit(unit(features[:, 0]).reshape(10, 60, DIM).mean(1))
    nearest = (unit(queries[:, 0]) @ means.T).max(1)
    threshold = calibrated(Prototypes(), features, labels).rejection_threshold(0.05)
    assert (nearest >= threshold).mean() == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("learner", [Adapt(), Prototypes()], ids=["adapt", "proto"])
def test_a_support_of_a_few_scenes_does_not_refuse_photos_of_new_scenes(learner):
    """Each class has five scenes of four photos, which differ less than the scenes do."""
    features, labels = clusters([5] * 12, 0.5)
    noise = np.random.default_rng(2).normal(0, 0.15, (240, 1, DIM)).astype(np.float32)
    fit = calibrated(learner, features.repeat(4, 0) + noise, labels.repeat(4))
    queries = rows_of(clusters([100] * 12, 0.52, 1)[0])
    familiarity = fit.familiarity(queries, fit.fitted(queries))
    assert 0.03 < (familiarity < fit.rejection_threshold(0.2)).mean() < 0.27
    assert (familiarity < np.quantile(fit.held_out.familiarity, 0.2)).mean() > 0.33  # Photo by photo.


def test_a_sample_of_a_large_support_calibrates_as_all_of_it_does(monkeypatch):
    features, labels = clusters([200] * 10, 1.2)
    whole = calibrated(Prototypes(), features, labels)
    monkeypatch.setattr(calibration, "SAMPLE", 600)
    part = calibrated(Prototypes(), features, labels)
    assert len(part.sample.photos) == 600 and np.bincount(labels[part.sample.photos]).tolist() == [60] * 10
    assert part.inverse_temperature == pytest.approx(whole.inverse_temperature, rel=0.15)
    assert (whole.held_out.familiarity < part.rejection_threshold(0.1)).mean() == pytest.approx(0.1, abs=0.03)
    # The review needs every photo, and so does a rate that is too low for the sample.
    assert part.rejection_threshold(0.001) == whole.rejection_threshold(0.001)
    np.testing.assert_array_equal(part.held_out.predicted, whole.held_out.predicted)
