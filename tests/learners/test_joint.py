"""Class names and a second backbone as evidence, on synthetic features."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from fsljax.learners import Rows
from fsljax.learners.adapt import Adapt
from fsljax.learners.driver import FittedLearner
from fsljax.learners.joint import JointAdapt
from fsljax.methods.name_evidence import trust_in_names
from fsljax.methods.sphere import unit

WAY, DIM = 7, 32  # The driver pads 7 classes to 8.
LABELS, TRUTH = np.arange(WAY), np.arange(WAY).repeat(9)
CENTRES = np.random.default_rng(0).normal(size=(2, WAY, DIM))


def rows(labels, seed, noises=(2.0,)):
    """Gives each backbone one intermediate layer of noise, and a feature near its class's centre."""
    rng, readouts = np.random.default_rng(seed), []
    for centres, noise in zip(CENTRES[-len(noises) :], noises, strict=True):
        feature = centres[labels] + noise * rng.normal(size=(len(labels), DIM))
        readouts += [rng.normal(size=(len(labels), 4)).astype(np.float32), feature.astype(np.float32)]
    return Rows.of(readouts[-1][:, None], readouts=readouts)


def scores(learner, seed, **options):
    return FittedLearner.fit(learner, rows(LABELS, seed, **options), LABELS)(
        rows(TRUTH, 99, **options)
    ).scores


def accuracy(learners, **options):
    return np.mean([scores(each, seed, **options).argmax(1) == TRUTH for seed, each in enumerate(learners)])


def named(centres):
    return JointAdapt(texts=(20 * unit(centres)).astype(np.float32))


def test_trust_is_the_posterior_mean_and_ignores_padding():
    logits = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32) + 2 * np.eye(5, 4, dtype="f")
    labels, factors = np.array([0, 1, 2, 0, -1]), np.linspace(0, 2, 21)
    likelihoods = [log_softmax(factor * logits[:4, :3], 1)[range(4), labels[:4]].sum() for factor in factors]
    expected = softmax(likelihoods + np.log([0.75] + [0.25 / 20] * 20)) @ factors
    trust = trust_in_names(jnp.asarray(logits), jnp.asarray(labels), jnp.arange(4) < 3)
    assert trust == pytest.approx(expected, rel=1e-4)


def test_true_names_help_and_meaningless_ones_cost_little():
    plain = accuracy([Adapt()] * 20)
    assert accuracy([named(CENTRES[1])] * 20) > plain + 0.25
    meaningless = np.random.default_rng(1).normal(size=(20, WAY, DIM))
    assert accuracy(map(named, meaningless)) > plain - 0.02


def test_texts_of_zero_give_the_scores_of_adapt():
    np.testing.assert_allclose(scores(named(np.zeros((WAY, DIM))), 0), scores(Adapt(), 0), atol=1e-3)


def test_a_companion_helps_where_the_main_backbone_is_weak():
    assert accuracy([JointAdapt(paired=True)] * 5, noises=(0.5, 2.0)) > accuracy([Adapt()] * 5) + 0.3
