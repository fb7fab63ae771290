import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsljax import methods
from fsljax.core.user_code import is_ours
from fsljax.evaluation import parse_method
from fsljax.learners import Learner, Needs, Resources, Rows, Task, Transform
from fsljax.learners.driver import FittedLearner, TaskShape, padded
from fsljax.testing import check_learner

OURS = {
    name: part
    for name, part in (Learner.kinds | Transform.kinds).items()
    if is_ours(part) and not (part().needs.pixels or part().needs.validation)
}
SHORTER = {"calibration": {"samples": 60}, "deepemd": {"epochs": 3}, "tim": {"steps": 50}}


def clusters(sizes, spread=1.0, seed=0, views=1):
    means = np.random.default_rng(1000).normal(size=(len(sizes), 1, 16))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(size=(len(labels), views, 16))
    return Rows.of((means[labels] + spread * noise).astype(np.float32)), labels


@pytest.mark.parametrize("name", OURS)
def test_our_parts_keep_the_contract(name):
    check_learner(OURS[name](**SHORTER.get(name, {})))


class CountsPadding(Learner):
    def fit(self, task):
        return task.onehot.T @ task.support.features / len(task.labels)

    def score(self, state, query):
        return query.features @ state.T


class TakesPaddingForLast(Learner):
    def fit(self, task):
        return task.support.features[task.shots.cumsum() - 1]

    def score(self, state, query):
        return query.features @ state.T


class Peeks(Learner):
    def fit(self, task):
        return task.class_means(task.support.features)

    def score(self, state, query):
        return (query.features - query.features.sum(0) / query.real.sum()) @ state.T


@pytest.mark.parametrize(
    ("part", "fault"),
    [(CountsPadding, "Padding"), (TakesPaddingForLast, "among the rows"), (Peeks, "other queries")],
)
def test_a_broken_contract_is_named(part, fault):
    with pytest.raises(AssertionError, match=fault):
        check_learner(part())


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("euclidean", methods.euclidean_scores),
        ("logistic", methods.logistic_scores),
        ("head", lambda *arrays, mask: methods.cosine_head_scores(*arrays, jax.random.key(0), mask=mask)),
        ("soc", methods.soc_scores),
    ],
)
def test_a_flat_uneven_support_gives_the_kernels_scores(text, kernel):
    sizes, method = np.array([1, 7, 2, 5]), parse_method(text)
    (support, labels), (query, _) = clusters(sizes, views=3), clusters([20] * 4, seed=1, views=3)
    ours, theirs = ((rows.views if method.needs.views else rows.features) for rows in (support, query))
    grouped, mask = np.zeros((4, 7, *ours.shape[1:]), np.float32), np.arange(7) < sizes[:, None]
    grouped[mask] = ours
    scores, expected = (
        FittedLearner.fit(method.learner, support, labels)(query).scores,
        kernel(grouped, theirs, mask=mask),
    )
    np.testing.assert_allclose(scores - scores[:, :1], expected - expected[:, :1], atol=2e-4)


def test_map_classes_hands_each_class_its_own_rows_whatever_is_held_out():
    rng = np.random.default_rng(0)
    support, labels = clusters(rng.permutation([40, 17, 9, 6, 6, 5, 2, 1, 1, 1, 3]))
    shape = TaskShape.of(labels[None], 12)

    @jax.jit
    def sums(labels):
        task = Task(support.only(labels >= 0), labels, None, None, *shape)
        return task.map_classes(lambda views, mask: (views.sum((0, 1)), mask.sum()))

    assert 1 < len(shape.buckets) <= 5
    for share in 0, 0.3, 0.8:
        kept = np.where(rng.random(len(labels)) < share, -1, labels)
        totals, counts = sums(jnp.asarray(kept))
        np.testing.assert_array_equal(counts, np.bincount(kept[kept >= 0], minlength=12))
        np.testing.assert_allclose(totals, [support.features[kept == c].sum(0) for c in range(12)], atol=1e-4)


def test_a_huge_class_among_a_thousand_does_not_pad_the_others():
    support, labels = clusters([5000] + [1] * 999, 0.01)
    assert sum(count * size for count, size in TaskShape.of(labels[None], padded(1000)).buckets) < 2 * len(
        labels
    )
    scores = FittedLearner.fit(parse_method("proto").learner, support, labels)(support[-50:]).scores
    assert (scores.argmax(1) == labels[-50:]).all()


def test_only_floats_and_declared_settings_are_traced():
    class Neighbours(Learner):
        k: int = 3
        weight: float = 1.0

    assert jax.tree.leaves(Neighbours()) == [1.0]
    assert 7 in jax.tree.leaves(parse_method("tcpr:k=7").transform.bind(Resources(np.ones((9, 2)))))[:2]


def test_a_chain_needs_what_either_part_needs():
    assert parse_method("tcpr-transductive+soc").needs == Needs(views=True, queries=True, solver=False)
