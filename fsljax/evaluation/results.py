"""Turns outcomes into the rows of `results.json`, and saves their episodes for later comparisons."""

import importlib.metadata
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

import fsljax
from fsljax.config import EvalConfig
from fsljax.core import sharding, storage
from fsljax.core.statistics import mean_and_interval
from fsljax.data.episode_files import episode_arrays
from fsljax.data.episodes import Episodes
from fsljax.evaluation.compare import Outcome
from fsljax.features.source import FeatureSource

ResultRow = dict[str, Any]


def rows(outcomes: Sequence[Outcome], protocol: EvalConfig, **columns: Any) -> list[ResultRow]:
    """Returns a row of `results.json` for each outcome, with `columns` added to each.

    At each shot, every method but the first also gets its paired difference from the first.
    """
    result = []
    first_at_shot: dict[int | None, Outcome] = {}
    for outcome in outcomes:
        accuracy, ci95 = mean_and_interval(outcome.accuracies)
        row = {
            "method": outcome.method.text,
            "params": outcome.method.describe() | ({"views": outcome.views} if outcome.views else {}),
            **columns,
            **_shape(outcome.episodes, protocol),
            "episodes": len(outcome.episodes),
            "repeats": protocol.repeats,
            "disjoint": protocol.disjoint,
            "transductive": outcome.method.needs.queries,
            "precision": outcome.precision,
            "accuracy": accuracy,
            "ci95": ci95,
        }
        baseline = first_at_shot.setdefault(outcome.episodes.shot, outcome)
        if baseline is not outcome:
            difference, ci95 = mean_and_interval(outcome.accuracies - baseline.accuracies)
            row["paired"] = {"against": baseline.method.text, "difference": difference, "ci95": ci95}
        if outcome.views and outcome.views.get("count", 1) > outcome.method.views.count == 1:
            row["note"] = f"took the mean of the file's {outcome.views['count']} views"
        if outcome.trials:
            row["validation_trials"] = list(outcome.trials)
        result.append(row)
    return result


def _shape(episodes: Episodes, protocol: EvalConfig) -> ResultRow:
    """Returns the entries for the way, shot and queries, with their means if the episodes are uneven."""
    if episodes.balanced:
        return {
            "way": episodes.way,
            "shot": episodes.shot,
            "queries": episodes.query.shape[1] // episodes.way,
        }
    ways = episodes.support_labels.max(1) + 1
    shots, queries = (
        (labels >= 0).sum(1) / ways for labels in (episodes.support_labels, episodes.query_labels)
    )
    means = {"way": float(ways.mean()), "shot": float(shots.mean()), "queries": float(queries.mean())}
    if protocol.variable:
        return {"way": None, "shot": None, "queries": None, "variable": True, "means": means}
    asked = {"way": protocol.way, "shot": episodes.shot, "queries": protocol.queries}
    return asked | {"imbalance": protocol.imbalance, "means": means}


def data_fingerprint(source: FeatureSource) -> str:
    return source.origin.get("data_fingerprint") or source.fingerprint


def describe_protocol(
    source: FeatureSource, protocol: EvalConfig, base: FeatureSource | None = None
) -> dict[str, Any]:
    """Returns the fingerprints, resolutions, seed, versions and devices that the results depend on."""
    libraries = {name: importlib.metadata.version(name) for name in ("jax", "flax", "numpy", "pillow")}
    return {
        "data_fingerprint": data_fingerprint(source),
        "base_fingerprint": base and data_fingerprint(base),
        "weights_fingerprint": source.origin.get("weights"),
        "stored_resolution": source.origin.get("stored_resolution"),
        "input_resolution": source.origin.get("image_size"),
        "crop_rounding": source.origin.get("preprocessing", {}).get("crop_rounding", "none"),
        "seed": protocol.seed,
        "versions": {"fsljax": fsljax.__version__, **libraries},
        "devices": sharding.describe(),
    }


def save_episodes(path: epath.PathLike, outcomes: Sequence[Outcome], source: FeatureSource) -> None:
    """Writes the episodes and each outcome's results to a file.

    The arrays `accuracies_r` and `predictions_r` belong to row r of the results.
    `fsljax.data.episode_files` reads the episodes back.
    """
    arrays = {"labels": source.labels}
    for row, outcome in enumerate(outcomes):
        episodes, predictions = outcome.episodes, outcome.predictions.astype(np.int16)
        arrays |= episode_arrays(episodes)
        if episodes.balanced:
            predictions = predictions.reshape(len(episodes), episodes.way, -1)
        else:
            predictions[episodes.query_labels < 0] = -1
        arrays[f"accuracies_{row}"], arrays[f"predictions_{row}"] = outcome.accuracies, predictions
    header = {
        "rows": [{"method": outcome.method.text, "shot": outcome.episodes.shot} for outcome in outcomes],
        "classes": list(source.classes),
        "images": list(source.names),
    }
    storage.write_arrays(path, "episodes", header, **arrays)
