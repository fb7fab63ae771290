import functools

import jax
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fsljax.learners import Rows, TransformedLearner
from fsljax.learners.adapt import Adapt
from fsljax.learners.driver import FittedLearner
from fsljax.learners.tcpr import SupportTcpr
from fsljax.methods.discriminant import fit_discriminant, layer_weights, likeness
from fsljax.methods.sphere import unit

SIZES = [1, 6, 2, 4]


def layers(sizes, seed=0, widths=(5, 7, 8), noise=(3.0, 0.3, 1.0)):
    """Unit vectors. The class means are the same for every seed."""
    labels, fixed, rng = np.repeat(np.arange(len(sizes)), sizes), *map(np.random.default_rng, (1000, seed))
    means = [2 + fixed.normal(size=(len(sizes), width)) for width in widths]
    found = [m[labels] + n * rng.normal(size=m[labels].shape) for m, n in zip(means, noise, strict=True)]
    return [unit(x).astype(np.float32) for x in found], labels


def rows_of(readouts):
    return Rows.of(readouts[-1][:, None], readouts=readouts)


def plain_weights(found, labels):
    freedom = len(labels) - len(set(labels))
    total = np.array([x.var(0, ddof=1).sum() for x in found])
    within = np.array(
        [sum(x[labels == c].var(0).sum() * (labels == c).sum() for c in set(labels)) for x in found]
    )
    fisher = np.maximum(total / (within / freedom) - 1, 0)
    weights = (freedom * np.minimum(fisher / fisher[-1], 2) + 10 * (1 - total[-1]) ** 2) / (freedom + 20)
    return np.r_[weights[:-1], 1]


@pytest.mark.parametrize("widths", [(5, 7, 8), (2, 3, 4)], ids=["few rows", "more rows than components"])
def test_it_equals_a_plain_inverse_of_the_covariance(widths):
    (support, labels), (query, _) = layers(SIZES, 0, widths), layers([3] * 4, 1, widths)
    weights = plain_weights(support, labels)
    x, q = (np.hstack([a * w**0.5 for a, w in zip(each, weights, strict=True)]) for each in (support, query))
    centre, variance = x.mean(0), x.var(0, ddof=1).sum()
    within = sum(np.cov(x[labels == c].T, bias=True) * n for c, n in enumerate(SIZES)) / len(x)
    inverse = np.linalg.inv(within / (0.001 * variance) + np.eye(x.shape[1])) / variance
    means, shots = np.array([x[labels == c].mean(0) for c in range(4)]), np.array(SIZES)

    def far(points, others):
        return np.array([[(a - b) @ inverse @ (a - b) for b in others] for a in points])

    room = np.sqrt(np.sort(far(means, means))[:, 1] / far([centre], means)[0]) / 2
    shrunk = means + np.minimum(1 / (shots + 1), room)[:, None] * (centre - means)
    found = FittedLearner.fit(Adapt(), rows_of(support), labels)(rows_of(query))
    np.testing.assert_allclose(found.scores, -7.5 * weights.sum() ** 0.25 * np.log(far(q, shrunk)), atol=0.02)
    strange = (far(q, means) / (1 + 1 / shots)).min(1) / far(q, [centre])[:, 0] ** 0.5
    np.testing.assert_allclose(found.familiarity, -strange, rtol=0.005)


def test_a_lone_photo_keeps_its_place_beside_a_large_class():
    support, labels = layers(SIZES, noise=(0.001,) * 3)
    for x in support:
        x[0] = unit(x[1] + 0.1 * (x[-1] - x[1]) + 0.02)
    assert (
        FittedLearner.fit(Adapt(), rows_of(support), labels)(rows_of(support)).scores.argmax(1) == labels
    ).all()


def test_with_many_rows_it_answers_as_scikit_learn_does():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 3
    x = (np.eye(3, 6)[labels] + rng.normal(size=(3000, 6))) @ (np.eye(6) + rng.random((6, 6)))
    ours = jax.jit(lambda x, y: fit_discriminant(x, y, 3, 1e-5).distances(x)[0].argmin(1))(x, labels)
    assert (ours == LinearDiscriminantAnalysis().fit(x, labels).predict(x)).mean() > 0.995


def test_layers_count_as_the_support_says_and_copies_say_nothing():
    @functools.partial(jax.jit, static_argnums=2)
    def weigh(layers, labels, way):
        return layer_weights(layers, labels, way, likeness(layers[-1], labels) / 2)

    found, labels = layers([10] * 4)
    noisy, clear, last = weigh(found, labels, 4)
    assert noisy < 0.3 < last == 1 < clear
    lone = [x[::10] for x in found]
    padded = [np.pad(x, [(0, 36), (0, 0)]) for x in lone], np.r_[:4, [-1] * 36]
    np.testing.assert_allclose(
        weigh(*padded, 4)[:2], (lone[-1] @ lone[-1].T)[np.triu_indices(4, 1)].mean() ** 2 / 2, 1e-4
    )
    copied = weigh([x.repeat(10, 0) for x in lone], labels, 4)
    assert copied[0] == copied[1] < 0.5


def test_a_transform_that_centres_the_feature_leaves_the_other_layers_their_weight():
    support, labels = layers([1] * 4)
    plain = FittedLearner.fit(Adapt(), rows_of(support), labels).arrays()["0.layers"]
    centred = FittedLearner.fit(
        TransformedLearner(SupportTcpr(), Adapt()), rows_of(support), labels
    ).arrays()["0.classifier.layers"]
    assert plain.min() > 0.1 and centred == pytest.approx(plain)


def test_identical_photos_give_equal_finite_scores():
    support, labels = layers(SIZES)
    found = FittedLearner.fit(Adapt(), rows_of([x[[0] * 13] for x in support]), labels)(rows_of(support))
    assert np.isfinite(found.scores).all() and np.isfinite(found.familiarity).all()
    np.testing.assert_allclose(found.scores[1:] - found.scores[1:, :1], 0, atol=0.01)


def test_no_array_grows_with_the_square_of_the_rows():
    x, labels = jax.ShapeDtypeStruct((50_000, 64), np.float32), jax.ShapeDtypeStruct((50_000,), np.int32)
    program = str(
        jax.make_jaxpr(lambda x, y: (fit_discriminant(x, y, 1000, 0.001), layer_weights([x], y, 1000, 0.0)))(
            x, labels
        )
    )
    assert "[50000,64]" in program and "[50000,50000]" not in program and "[50000,1000]" not in program
