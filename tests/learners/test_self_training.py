import numpy as np
import pytest

from fsljax.learners import Rows
from fsljax.learners.adapt import Adapt
from fsljax.learners.driver import FittedLearner
from fsljax.learners.prototypes import Prototypes
from fsljax.learners.self_training import SelfTrained

CENTRES = np.random.default_rng(0).normal(size=(5, 100))
LABELS = np.arange(4)


def rows(classes, seed):
    x = (CENTRES[classes] + 2 * np.random.default_rng(seed).normal(size=(len(classes), 100))).astype(
        np.float32
    )
    return Rows.of(x[:, None], readouts=[x])


def fit(learner, pile):
    return FittedLearner.fit(
        SelfTrained.wrapping(learner, pile, np.arange(len(pile))), rows(LABELS, 1), LABELS
    )


@pytest.mark.parametrize("learner", [Adapt(), Prototypes()])
def test_a_skewed_pile_with_an_unknown_class_helps(learner):
    truth = np.tile(LABELS, 100)
    plain = FittedLearner.fit(learner, rows(LABELS, 1), LABELS)
    trained = fit(learner, rows(np.repeat(np.arange(5), [45, 25, 15, 10, 25]), 2))
    before, after = ((each(rows(truth, 3)).scores.argmax(1) == truth).mean() for each in (plain, trained))
    assert after > before + 0.05


def test_an_image_of_the_pile_is_answered_by_a_fit_that_did_not_see_it():
    pile = rows(np.tile(LABELS, 30), 2)
    trained = fit(Adapt(), pile)
    pseudo_labels = trained.arrays()["0.labels"][: len(pile)]
    held = np.arange(len(pile)) % 5 == 3
    labels = np.r_[LABELS, np.where(held, -1, pseudo_labels)]
    order = np.argsort(labels)
    expected = FittedLearner.fit(Adapt(), rows(LABELS, 1).joined(pile)[order], labels[order])(pile[held])
    supervised = FittedLearner.fit(Adapt(), rows(LABELS, 1), LABELS)(pile[held])
    scores = 0.7 * expected.scores + 0.3 * supervised.scores
    np.testing.assert_allclose(trained(pile[held]).scores, scores, atol=0.01)
    np.testing.assert_allclose(trained(pile[held]).familiarity, expected.familiarity, atol=0.01)
