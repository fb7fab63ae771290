import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fsljax.learners import Rows, TransformedLearner
from fsljax.learners.adapt import Adapt
from fsljax.learners.driver import FittedLearner
from fsljax.learners.tcpr import SupportTcpr
from fsljax.methods import discriminant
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
    spread = sum(((x[labels == c] - means[c]) ** 2).sum() for c in range(4)) / (len(x) - 4) / variance
    excess = 1 - (6 / 7**2) / (shots / (shots + 1) ** 2)  # The largest class has six rows.
    error = 0.75 * np.minimum(spread / shots * excess, np.sort(far(means, means))[:, 1])
    inflation = (1 - np.minimum(1 / (shots + 1), room)) ** 2 * error
    distances = far(q, shrunk) + inflation.max() - inflation
    np.testing.assert_allclose(found.scores, -7.5 * weights.sum() ** 0.25 * np.log(distances), atol=0.02)
    strange = (far(q, means) / (1 + 1 / shots)).min(1) / far(q, [centre])[:, 0] ** 0.5
    np.testing.assert_allclose(found.familiarity, -strange, rtol=0.005)


def test_a_lone_photo_keeps_its_place_beside_a_large_class():
    support, labels = layers(SIZES, noise=(0.001,) * 3)
    for x in support:
        x[0] = unit(x[1] + 0.1 * (x[-1] - x[1]) + 0.02)
    assert (
        FittedLearner.fit(Adapt(), rows_of(support), labels)(rows_of(support)).scores.argmax(1) == labels
    ).all()


@functools.partial(jax.jit, static_argnums=3)
def answers(x, labels, query, way):
    return fit_discriminant(x, labels, way, 0.001).distances(query)[0].argmin(1)


@pytest.mark.parametrize("shot", [1, 2, 5])
def test_a_small_class_beside_a_large_one_keeps_its_queries_and_takes_no_others(shot):
    """The classes are 8 standard deviations apart, but a row is 20 from its class's mean."""
    rng, truth = np.random.default_rng(shot), np.arange(400) % 2
    labels = np.repeat([0, 1, -1], [100, shot, 5 - shot])
    x, query = (rng.normal(size=(len(y), 400)) + 8 * np.outer(y, np.eye(400)[0]) for y in (labels, truth))
    right = answers(x, labels, query, 2) == truth
    assert right[truth == 0].mean() > 0.8 and right[truth == 1].mean() > 0.6


def test_a_lone_row_amid_a_large_and_varied_class_does_not_take_it_over():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, -1], [100, 1, 4])
    x, query = rng.normal(size=(105, 400)), rng.normal(size=(400, 400))
    x[100] *= 0.3
    # The two classes have about the same mean, so neither should get nearly all of the queries.
    assert 0.25 < (answers(x, labels, query, 2) == 0).mean() < 0.75


def test_classes_of_equal_size_get_no_offsets():
    support, labels = layers([3] * 5)  # The driver adds a sixth class, which has no rows.
    assert not FittedLearner.fit(Adapt(), rows_of(support), labels).arrays()["0.discriminant.offsets"].any()


def test_the_approximations_for_large_supports_change_the_distances_little(monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(40).repeat(10)
    means = rng.normal(size=(20, 200)).repeat(2, 0) + 0.05 * rng.normal(size=(40, 200))  # Pairs of twins.
    x = jnp.asarray(means[labels] + 3 * rng.normal(size=(400, 200)) / np.arange(1, 201))

    def fitted():
        return jax.jit(lambda x, y: fit_discriminant(x, y, 40, 0.001))(x, labels)

    exact = fitted()
    for name, value in {"_MOST_RANK": 64, "_MANY_CLASSES": 8, "_PROJECTED_DIM": 32}.items():
        monkeypatch.setattr(discriminant, name, value)
    approximate = fitted()
    assert approximate.nuisance.shape == (64, 200) and (exact.shares > 1 - 1 / 12).all()
    np.testing.assert_allclose(approximate.shares, exact.shares, atol=1e-3)
    np.testing.assert_allclose(approximate.distances(x)[0], exact.distances(x)[0], rtol=0.05)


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
