"""Writes runs whose results are synthetic, for the tests of tables."""

import numpy as np

import fsljax.training.objectives  # noqa: F401  (A run may name its objective.)
from fsljax.config import Config, EvalConfig
from fsljax.core import settings, storage
from fsljax.data.episodes import sample_episodes
from fsljax.evaluation import parse_method, results
from fsljax.evaluation.compare import Outcome
from fsljax.features import Features

SOURCE = Features.of(np.ones((120, 1, 2)), np.arange(120) // 30, list("abcd"))


def make_run(
    folder,
    seed=0,
    *,
    name="mine",
    episodes=0,
    data="d1",
    init="",
    count=30,
    shown="birds",
    sample=sample_episodes,
    methods=("proto", "euclidean"),
    shots=(1,),
    changes=None,
):
    """Writes a finished run with random answers, and returns the accuracies of each method and shot."""
    rng = np.random.default_rng(list(folder.encode()))
    drawn = [
        sample(SOURCE.labels, SOURCE.classes, way=2, shot=shot, queries=4, count=count, seed=episodes)
        for shot in shots
    ]
    outcomes = [
        Outcome(parse_method(m), own, rng.integers(0, 2, (count, 8))) for m in methods for own in drawn
    ]
    config = Config(name, seed=seed, init=init)
    for setting, value in (changes or {}).items():
        settings.override(config, setting, value)
    storage.write_json(f"{folder}/config.json", settings.to_dict(config))
    storage.write_json(f"{folder}/data.json", {"splits": {"train": {"fingerprint": "t"}}})
    protocol = {"data": shown, "data_fingerprint": data, "weights_fingerprint": folder, "seed": episodes}
    rows = results.rows(outcomes, EvalConfig(), data=shown, backbone=folder, split="test")
    storage.write_json(f"{folder}/results.json", {"protocol": protocol, "results": rows})
    results.save_episodes(f"{folder}/results-episodes.npz", outcomes, SOURCE)
    return np.array([outcome.accuracies for outcome in outcomes])


def edit(file, change):
    content = storage.read_json(file)
    change(content)
    storage.write_json(file, content)


def cells(markdown):
    """Returns the cells of a Markdown table's header and rows."""
    rows = [
        [cell.strip() for cell in line[2:-2].split(" | ")]
        for line in markdown.splitlines()
        if line[:1] == "|"
    ]
    return rows[:1] + rows[2:]
