import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

from fsljax.config import EvalConfig
from fsljax.core import sharding
from fsljax.core.errors import UserError
from fsljax.data.episodes import sample_episodes
from fsljax.evaluation import compare, evaluate, mean_and_interval, parse_method, results, runner
from fsljax.features import Features
from fsljax.methods import soc_scores
from fsljax.report.table import evaluation_text


def make_features(seed, dim=12):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(6), 12)
    vectors = 1 + 0.5 * rng.normal(size=(6, 1, dim))[labels] + rng.normal(size=(72, 3, dim))
    return Features.of(vectors.astype(np.float32), labels, list("abcdef"))


NOVEL, BANK, VALIDATION = map(make_features, range(3))
EPISODES = sample_episodes(NOVEL.labels, NOVEL.classes, way=3, shot=2, queries=4, count=21)
PROTOCOL = EvalConfig(way=3, shots=(2,), queries=4, episodes=21)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def pooled(x):
    return unit(unit(x).mean(-2)) * np.linalg.norm(x, axis=-1).mean(-1, keepdims=True)


def power(x):
    return np.sign(x) * np.abs(x) ** 0.7


def plain_transform(name, support, query):
    bank, support = pooled(BANK.vectors), support.reshape(-1, support.shape[-1])

    def neighbours(mean, k=10):
        cosines = unit(bank) @ unit(mean)
        top = np.argsort(-cosines)[:k]
        return unit(np.sqrt(cosines[top].clip(0)) @ unit(bank)[top])

    def remove(centroid):
        return lambda x: unit(x) - (unit(x) @ unit(centroid))[..., None] * unit(centroid)

    mean = unit(support).mean(0)
    return {
        "l2": unit,
        "power": power,
        "zn": lambda x: x - x.mean(-1, keepdims=True),
        "simpleshot": lambda x: x - bank.mean(0),
        "tcpr:k=10": remove(neighbours(mean)),
        "tcpr-adaptive": remove(max((neighbours(mean, k) for k in (4, 16, 64, 72)), key=mean.dot)),
        "tcpr-support": remove(mean),
        "tcpr-transductive": remove(unit(np.concatenate([support, query])).mean(0)),
        "tcpr:k=10@reference": lambda x: remove(neighbours(power(support).mean(0)))(power(x)),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "l2",
        "power",
        "zn",
        "simpleshot",
        "tcpr-adaptive",
        "tcpr-support",
        "tcpr-transductive",
        "tcpr:k=10",
        "tcpr:k=10@reference",
    ],
)
def test_transforms_with_prototypes_follow_a_plain_loop(name):
    predictions = evaluate(parse_method(f"proto+{name}"), NOVEL, EPISODES, BANK)
    for indices, ours in zip(EPISODES.indices, predictions, strict=True):
        support, query = pooled(NOVEL.vectors[indices[:, :2]]), pooled(NOVEL.vectors[indices[:, 2:].ravel()])
        transform = plain_transform(name, support, query)
        expected = (unit(transform(query)) @ unit(unit(transform(support)).mean(1)).T).argmax(1)
        np.testing.assert_array_equal(ours.ravel(), expected)


def test_soc_after_tcpr_transforms_every_crop():
    predictions = evaluate(parse_method("tcpr:k=10+soc:alpha=0.5"), NOVEL, EPISODES, BANK)
    for indices, ours in zip(EPISODES.indices, predictions, strict=True):
        support, query = NOVEL.vectors[indices[:, :2]], NOVEL.vectors[indices[:, 2:].ravel()]
        transform = plain_transform("tcpr:k=10", pooled(support), pooled(query))
        np.testing.assert_array_equal(
            ours.ravel(), soc_scores(transform(support), transform(query), alpha=0.5).argmax(1)
        )


def test_chunks_and_new_settings_compile_nothing(caplog):
    episodes = sample_episodes(NOVEL.labels, NOVEL.classes, way=2, shot=1, queries=2, count=1500)
    with jax.log_compiles():
        for k in 5, 50:
            evaluate(parse_method(f"tcpr:k={k}+proto"), NOVEL, episodes, BANK)
    assert sum("Compiling jit(predict)" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("proto", "center l2 proto"),
        ("MultiCrop", "crops l2 proto"),
        ("soc", "crops l2 soc"),
        ("tcpr", "center tcpr head"),
        ("crops9 + tcpr", "crops tcpr head"),
        ("tcpr+soc", "crops tcpr soc"),
        ("simpleshot", "center simpleshot euclidean"),
        ("head@reference", "center power head"),
        ("crops:2+Logistic:C=1E+2+zn", "crops zn logistic"),
    ],
)
def test_parts_left_out_are_implied(text, parts):
    assert [part["name"] for part in parse_method(text).describe().values()] == parts.split()


def test_the_reference_variant_yields_to_typed_settings():
    method = parse_method("crops:9+soc:beta=0.5@reference")
    assert (method.views.count, method.views.flip) == (9, True)
    assert (method.classifier.alpha, method.classifier.beta) == (1, 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("proto+soc", "both proto and soc"),
        ("soc:beta=0.5:beta=0.6", "the setting beta twice"),
        ("soc:alfa=1", "Did you mean 'alpha'"),
        ("crops:0", "at least 1"),
        ("proto:3", "no settings"),
        ("soc@paper", "reference"),
    ],
)
def test_a_bad_method_is_named(text, message):
    with pytest.raises(UserError, match=message):
        parse_method(text)


def test_intervals_and_paired_differences_are_scipys():
    protocol = dataclasses.replace(PROTOCOL, methods=("proto", "tcpr-transductive+proto"), repeats=2)
    first, second = outcomes = compare(NOVEL, protocol)
    rows = results.rows(outcomes, protocol, split="test")
    low, high = stats.ttest_rel(second.accuracies, first.accuracies).confidence_interval()
    assert rows[1]["paired"] == {
        "against": "proto",
        "difference": pytest.approx((low + high) / 2),
        "ci95": pytest.approx((high - low) / 2),
    }
    assert mean_and_interval(first.accuracies)[1] == pytest.approx(
        stats.sem(first.accuracies) * stats.t.ppf(0.975, 41)
    )
    assert rows[0]["episodes"] == 42 and "(transductive)" in evaluation_text(rows)


def test_auto_chooses_on_validation_classes_alone():
    protocol = dataclasses.replace(PROTOCOL, methods=("auto",))
    (first,), (second,) = (compare(novel, protocol, BANK, VALIDATION) for novel in (NOVEL, make_features(9)))
    best = max(first.trials, key=lambda trial: trial["accuracy"])
    assert first.trials == second.trials and first.method.transform.describe() == best["params"]["transform"]
    assert {trial["params"]["transform"]["name"] for trial in first.trials} >= {"l2", "tcpr"}
    assert not any(trial["params"]["transform"]["name"] == "tcpr-transductive" for trial in first.trials)


def test_auto_tunes_soc():
    (outcome,) = compare(NOVEL, dataclasses.replace(PROTOCOL, methods=("auto+soc",)), None, VALIDATION)
    best = max(outcome.trials[-16:], key=lambda trial: trial["accuracy"])
    assert outcome.method.classifier.describe() == best["params"]["classifier"]


def test_bad_features_and_banks_are_refused():
    tcpr = dataclasses.replace(PROTOCOL, methods=("tcpr",))
    with pytest.raises(UserError, match="tcpr-support"):
        compare(NOVEL, tcpr)
    with pytest.raises(UserError, match=r"width 12.* of 8"):
        compare(NOVEL, tcpr, make_features(1, dim=8))
    ours, theirs = (dataclasses.replace(NOVEL, origin={"backbone": "conv4", "weights": w}) for w in "ab")
    with pytest.raises(UserError, match="different backbones"):
        compare(ours, tcpr, theirs)
    with pytest.raises(UserError, match="holds the views"):
        compare(NOVEL, dataclasses.replace(PROTOCOL, methods=("crops:4",)))
    with pytest.raises(UserError, match="validation classes"):
        compare(NOVEL, dataclasses.replace(PROTOCOL, methods=("auto",)))
    with pytest.raises(UserError, match=r"NaN.*row 5"):
        Features.of(
            np.where(np.arange(72)[:, None, None] == 5, np.nan, NOVEL.vectors), NOVEL.labels, NOVEL.classes
        )


def test_kernels_that_call_lapack_never_run_side_by_side(monkeypatch):
    threads, pool = [], runner.ThreadPoolExecutor
    monkeypatch.setattr(sharding, "devices", lambda: (jax.devices()[0],))
    monkeypatch.setattr("fsljax.core.resources.cores", lambda: 2)
    monkeypatch.setattr(runner, "ThreadPoolExecutor", lambda count: threads.append(count) or pool(count))
    for text in "proto", "head":
        evaluate(parse_method(text), NOVEL, EPISODES)
    assert threads == [2, 1]


def test_a_file_of_more_crops_gives_as_many_as_are_asked_for():
    fewer = Features.of(NOVEL.vectors[:, :2], NOVEL.labels, NOVEL.classes)
    two, every = compare(NOVEL, dataclasses.replace(PROTOCOL, methods=("crops:2", "multicrop")))
    np.testing.assert_array_equal(
        two.predictions, compare(fewer, dataclasses.replace(PROTOCOL, methods=("proto",)))[0].predictions
    )
    assert (two.views["count"], every.views["count"]) == (2, 3)
    assert (two.predictions != every.predictions).any()
    with pytest.raises(UserError, match="not `crops:count=7`"):  # Seven is the default, but was asked for.
        compare(NOVEL, dataclasses.replace(PROTOCOL, methods=("crops:7",)))


def test_copies_in_a_feature_file_never_share_an_episode():
    copied = Features.of(NOVEL.vectors[np.arange(72) // 2 * 2], NOVEL.labels, NOVEL.classes)
    (outcome,) = compare(copied, dataclasses.replace(PROTOCOL, methods=("proto",)))
    assert all(len(set(episode.ravel() // 2)) == episode.size for episode in outcome.episodes.indices)


def test_absurd_protocols_are_refused_at_once():
    with pytest.raises(UserError, match="limit is"):
        compare(NOVEL, dataclasses.replace(PROTOCOL, episodes=10**6, repeats=100))
