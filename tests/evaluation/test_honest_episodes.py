"""Imbalanced and variable episodes, from the command to the report."""

import collections
import dataclasses

import numpy as np
import pytest
from PIL import Image

from fsljax.cli import main
from fsljax.config import DataConfig, EvalConfig
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data import published
from fsljax.data.episode_files import stored_episodes
from fsljax.evaluation import compare, runner
from fsljax.features import Features, save_features
from fsljax.features.extract import Extractor
from fsljax.features.opening import open_benchmark
from fsljax.report.confusions import by_class

RNG = np.random.default_rng(0)
LABELS = np.repeat(np.arange(7), [9, 12, 8, 20, 10, 8, 15])
VECTORS = (RNG.normal(size=(7, 1, 6))[LABELS] + RNG.normal(size=(len(LABELS), 1, 6))).astype(np.float32)
FEATURES = Features.of(VECTORS, LABELS, list("abcdefg"))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("flags", "shot", "caption"),
    [
        ("--way 3 --shot 2 --queries 4 --imbalance 0.5", 2, "3-way, 12 queries in Dirichlet(0.5) shares"),
        ("--variable", None, "Meta-Dataset's ways"),
    ],
)
def test_the_files_and_the_report_agree_with_a_loop(flags, shot, caption, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_features(FEATURES, "test.npz")
    traced, answer = [], runner.answer
    monkeypatch.setattr(runner, "answer", lambda *inputs: traced.append(1) or answer(*inputs))
    outputs = "--episodes 20 --repeats 2 --json r.json --save-episodes r-episodes.npz"
    assert main(f"evaluate test.npz {flags} {outputs}".split()) == 0
    assert 1 <= len(traced) <= 2 and caption in capsys.readouterr().out

    (row,), (_, arrays) = (
        storage.read_json("r.json")["results"],
        storage.read_arrays("r-episodes.npz", "episodes"),
    )
    episodes, x = stored_episodes(arrays, shot), unit(VECTORS[:, 0])
    accuracies, taken, chances = [], collections.Counter(), collections.Counter()
    for n in range(40):
        support, labels, real = episodes.support[n], episodes.support_labels[n], episodes.query_labels[n] >= 0
        members = [support[labels == c] for c in range(labels.max() + 1)]
        classes, queries = LABELS[[rows[0] for rows in members]], episodes.query[n, real]
        answers = (x[queries] @ unit(np.array([x[rows].mean(0) for rows in members])).T).argmax(1)
        assert arrays["predictions_0"][n].tolist() == [*answers, *[-1] * (~real).sum()]
        accuracies.append(100 * np.mean(classes[answers] == LABELS[queries]))
        taken.update(zip(LABELS[queries], classes[answers], strict=True))
        chances.update((true, other) for true in LABELS[queries] for other in classes)
    assert (row["shot"], row["episodes"]) == (shot, 40) and row["accuracy"] == pytest.approx(
        np.mean(accuracies)
    )
    assert len({tuple(np.bincount(labels + 1)) for labels in episodes.query_labels}) >= 3

    page = "".join(map(str, by_class(storage.locate("r-episodes.npz"))))
    worst = max((pair for pair in taken if pair[0] != pair[1]), key=lambda pair: taken[pair] / chances[pair])
    assert f">{taken[worst]} of {chances[worst]}<" in page
    assert main(["table", "r.json"]) == 0 and caption in capsys.readouterr().out


def test_only_the_images_that_uneven_episodes_use_are_embedded():
    class Recorded(Extractor):
        labels, classes, copies, groups, dim = LABELS, FEATURES.classes, FEATURES.copies, None, 6

        def __post_init__(self):
            self.asked = []

        def check(self, method):
            pass

        def extract(self, views, rows, *_):
            self.asked.append(rows)
            return FEATURES.take(rows, "some")

    protocol = EvalConfig(("center:size=8",), way=3, shots=(2,), queries=2, episodes=4, imbalance=2)
    (embedded,) = compare(source := Recorded(None, None), protocol)
    (stored,) = compare(FEATURES, dataclasses.replace(protocol, methods=("proto",)))
    np.testing.assert_array_equal(embedded.predictions, stored.predictions)
    assert set(source.asked[0]) == {*stored.episodes.support.flat, *stored.episodes.query.flat}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--variable --way 5", "Leave out --way"),
        ("--variable --imbalance", "both imbalanced and variable"),
        ("--imbalance --disjoint", "both disjoint and imbalanced"),
        ("--imbalance -1", "--imbalance must be at least 0"),
    ],
)
def test_kinds_of_episode_that_conflict_are_refused(flags, message, tmp_path, capsys):
    save_features(FEATURES, tmp_path / "test.npz")
    assert main(["evaluate", str(tmp_path / "test.npz"), *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_an_unsplit_benchmark_is_split_as_published_only_if_a_split_is_named(tmp_path):
    splits = published.benchmarks()["miniImageNet"].splits
    for number, name in enumerate(name for names in splits.values() for name in names):
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / name / "0.png")
    assert open_benchmark(DataConfig(str(tmp_path))).unsplit
    data = open_benchmark(DataConfig(str(tmp_path)), published_split=True)
    assert list(data.dataset.splits["test"].classes) == splits["test"]


def test_nan_scores_are_refused_and_not_taken_for_the_first_class():
    with pytest.raises(UserError, match="NaN"):
        compare(FEATURES, EvalConfig(("power:exponent=500",), way=3, shots=(2,), queries=2, episodes=4))


def test_validation_features_of_another_width_are_refused():
    narrow = Features.of(VECTORS[..., :3], FEATURES.labels, FEATURES.classes)
    with pytest.raises(UserError, match="validation set"):
        compare(FEATURES, EvalConfig(("auto",), way=3, shots=(2,), queries=2), validation=narrow)
