import tracemalloc

import jax
import numpy as np
import pytest
from scipy import special

from fsljax.classifier import calibration, fitting
from fsljax.classifier.photos import Photos, unit
from fsljax.evaluation.method import parse_method

DIM = 16
NO_BANK = np.zeros((0, DIM), np.float32)


def clusters(sizes, spread, seed=0, views=1):
    """The class means are the same for every seed."""
    means = np.random.default_rng(1000).normal(size=(len(sizes), 1, DIM))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), views, DIM))
    return (means[labels] + spread * noise).astype(np.float32), labels


def photos_of(features, labels, digests=None):
    digests = np.arange(len(labels), dtype=np.uint64) if digests is None else digests
    names = [f"{label:04}" for label in labels]
    return Photos(names, names, digests, features, [b""] * len(labels))


@pytest.mark.parametrize(
    "text",
    [
        "proto",
        "simpleshot",
        "tcpr-support+proto",
        "tcpr@reference",
        "logistic",
        "soc:search=iterative",
        "soc@reference",
    ],
)
def test_fitting_once_gives_the_scores_of_an_episode(text):
    features, labels = clusters([1, 3, 2], 1.0, views=3)
    queries, bank = clusters([24] * 3, 1.0, 1, views=3)[0], clusters([20], 1.0, 2)[0][:, 0]
    method = parse_method(text).with_bank(len(bank))
    mask = np.arange(3) < np.array([1, 3, 2])[:, None]
    padded = np.zeros((3, 3, 3, DIM), np.float32)
    padded[mask] = features
    expected = jax.jit(type(method).scores)(method, padded, queries, bank, jax.random.key(0), mask)
    scores = fitting.fit(method, features, labels, bank)(queries).scores
    np.testing.assert_allclose(scores - scores[:, :1], expected - expected[:, :1], atol=2e-4)


def test_a_huge_class_among_a_thousand_is_not_padded():
    features, labels = clusters([5000] + [1] * 999, 0.01)
    tracemalloc.start()
    scores = fitting.fit(parse_method("proto"), features, labels, NO_BANK)(features[-50:]).scores
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (scores.argmax(1) == labels[-50:]).all()
    assert peak < 1000 * 5000 * DIM * 4 / 20


def test_a_trained_classifier_caps_a_huge_class_and_says_so(caplog, monkeypatch):
    monkeypatch.setattr(fitting, "_PADDED_ROWS", 1)
    features, labels = clusters([90] + [1] * 9, 0.01)
    scores = fitting.fit(parse_method("logistic:c=100"), features, labels, NO_BANK)(features).scores
    assert (scores.argmax(1) == labels).all()
    assert "at most 40 photos" in caplog.text


def test_cross_validation_holds_out_copies_together_and_spares_lone_photos():
    features, labels = clusters([3, 2, 1], 1.0)
    features[1] = features[0]
    photos = photos_of(features, labels, np.array([7, 7, 8, 9, 10, 11], np.uint64))
    held, x = calibration.cross_validate(parse_method("proto"), photos, NO_BANK), unit(features[:, 0])
    assert held.rows.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(held.scores[[0, 1, 3]], x[[0, 1, 3]] @ x[[2, 4, 5]].T, atol=1e-5)
    np.testing.assert_allclose(held.scores[[2, 4]], x[[2, 4]] @ x[[0, 3, 5]].T, atol=1e-5)


@pytest.mark.parametrize("spread", [0.8, 1.6])
def test_scores_are_as_sure_as_they_are_right(spread):
    photos, method = photos_of(*clusters([20] * 10, spread)), parse_method("proto")
    score = fitting.fit(method, photos.features, photos.labels, NO_BANK)
    scale = calibration.softmax_scale(score, photos, calibration.cross_validate(method, photos, NO_BANK))
    queries, labels = clusters([200] * 10, spread, 1)
    scores = special.softmax(scale * score(queries).scores, axis=1)
    assert scores.max(1).mean() == pytest.approx((scores.argmax(1) == labels).mean(), abs=0.06)


def test_the_automatic_threshold_keeps_95_percent_of_new_photos():
    photos, queries = photos_of(*clusters([60] * 10, 0.5)), clusters([300] * 10, 0.5, 1)[0]
    nearest = (unit(queries[:, 0]) @ unit(photos.class_sums).T).max(1)
    assert (nearest >= calibration.least_similarity(photos)).mean() == pytest.approx(0.95, abs=0.025)
