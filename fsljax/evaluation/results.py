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
from fsljax.core.text import shot_name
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


def describe_episodes(row: ResultRow) -> str:
    """Describes a row's episodes in words, apart from their shot and their number."""
    if row.get("variable"):
        return "Meta-Dataset's ways, shots and queries"
    if concentration := row.get("imbalance"):
        return (
            f"{row['way']}-way, {row['way'] * row['queries']} queries in Dirichlet({concentration:g}) shares"
        )
    return f"{row['way']}-way, {row['queries']} queries a class"


def table(results: Sequence[ResultRow]) -> str:
    """Formats the results as a Markdown table with a caption and notes.

    There is a line for each data set and method. Each shot has a column for the accuracy and, if methods are
    compared, one for the paired difference.
    """
    shots = list(dict.fromkeys(row["shot"] for row in results))
    several = len({row.get("data") for row in results}) > 1
    against = next((row["paired"]["against"] for row in results if "paired" in row), None)
    lines: dict[tuple[str, ...], list[str]] = {}
    notes = []
    for row in results:
        label = f"{row['method']} (transductive)" if row["transductive"] else row["method"]
        cells = lines.setdefault((row["data"], label) if several else (label,), [])
        cells.append(f"{row['accuracy']:.2f} ± {row['ci95']:.2f}")
        if against:
            cells.append("{difference:+z.2f} ± {ci95:.2f}".format(**row["paired"]) if "paired" in row else "")
        if "note" in row:
            notes.append(f"{row['method']} {row['note']}.")
        if "validation_trials" in row:
            notes.append(f"{row['method']} at {shot_name(row['shot'])} chose {_spelled(row['params'])}.")
        if "published" in row:
            notes.append(published_note(row))
    header = ["data", "method"] if several else ["method"]
    for shot in shots:
        header += [shot_name(shot), f"vs {against}"] if against else [shot_name(shot)]
    body = [[*labels, *figures] for labels, figures in lines.items()]
    return "\n".join([_caption(results), "", markdown(header, body), *dict.fromkeys(notes)])


def published_note(row: ResultRow) -> str:
    """Returns the sentence that quotes the published accuracy for a row's method."""
    text = "Published for {method} at {shot}-shot, not measured here: {accuracy:.2f} ({source})."
    return text.format(**row | row["published"])


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Formats a Markdown table with aligned columns."""
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    body = [header, ["-" * width for width in widths], *lines]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in body)


def _caption(results: Sequence[ResultRow]) -> str:
    first = results[0]
    sets = dict.fromkeys(
        f"{row.get('data')} ({'synthetic, ' if row.get('synthetic') else ''}split: {row['split']})"
        for row in results
    )
    counts = " / ".join(dict.fromkeys(f"{row['episodes']:,}" for row in results))
    episodes = "disjoint episodes" if first["disjoint"] else "episodes"
    caption = (
        f"{', '.join(sets)}: {describe_episodes(first)}, {counts} {episodes}, one backbone. "
        "Accuracy in % with 95% intervals."
    )
    if any(row.get("seen_in_training") for row in results):
        caption += " WARNING: the backbone was trained on some of these classes."
    return caption


def _spelled(params: dict[str, Any]) -> str:
    """Writes the transform and the classifier as a user would type them, with their numeric settings."""

    def spell(name: str, **settings: Any) -> str:
        numbers = {k: v for k, v in settings.items() if type(v) in (int, float)}
        return ":".join([name, *(f"{k}={v}" for k, v in numbers.items())])

    return f"{spell(**params['transform'])}+{spell(**params['classifier'])}"
