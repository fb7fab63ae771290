"""Reads the rows of results files, with the facts that decide which rows may be pooled or paired."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.evaluation import results
from fsljax.runs import Run

logger = logging.getLogger(__name__)

_NOT_RECIPE = ("eval.", "runtime.", "data.path")


class Recipe(NamedTuple):
    """How a backbone was made. Backbones whose `facts` all agree are seeds of one recipe."""

    name: str
    facts: dict[str, Any]
    seed: int | None = None


class Scored(NamedTuple):
    """A method's accuracy on each episode, which allows paired comparisons across files."""

    episodes: str  # A digest of the episodes' image indices and labels.
    accuracies: Float[np.ndarray, " episode"]


@dataclasses.dataclass(frozen=True, eq=False)
class ResultEntry:
    """One row of a results file, with its protocol and the recipe of its backbone."""

    file: epath.Path
    row: results.ResultRow
    protocol: dict[str, Any]
    recipe: Recipe
    scored: Scored | None
    code: str | None  # A fingerprint of the user's own parts among the file's methods.


def read_entries(paths: Sequence[str]) -> list[ResultEntry]:
    """Reads every row of these results files, and of the results files in these runs' folders."""
    return [entry for path in paths for file in _files(path) for entry in _entries(file)]


def _files(path: str) -> list[epath.Path]:
    place = storage.locate(path)
    if not storage.exists(place):
        raise UserError(f"There is no run or results file {path}.")
    if not storage.is_dir(place):
        return [place]
    names = Run(place).results_files()
    first = next(names)
    files = [first] if storage.exists(first) else []
    files.extend(itertools.takewhile(storage.exists, names))
    if not files:
        raise UserError(f"{path} holds no results.json. Finish the run, or name a file that --json wrote.")
    return files


def _entries(file: epath.Path) -> Iterator[ResultEntry]:
    content = storage.read_json(file)
    rows = content.get("results")
    if not (isinstance(rows, list) and rows and "protocol" in content):
        raise UserError(f"{file} holds no results. Give a run, or a file from `fsljax evaluate --json`.")
    protocols = [content["protocol"], *content["protocol"].get("further_data", ())]
    recipes: dict[tuple[str, str | None], Recipe] = {}
    for row, scored in zip(rows, _scored(file, rows), strict=True):
        protocol = next((p for p in protocols if p.get("data") == row.get("data")), protocols[0])
        backbone = str(row["backbone"]), protocol.get("weights_fingerprint")
        if backbone not in recipes:
            recipes[backbone] = _recipe(file, *backbone)
        yield ResultEntry(
            file, row, protocol, recipes[backbone], scored, content.get("made_from", {}).get("code")
        )


def _recipe(file: epath.Path, backbone: str, weights: str | None) -> Recipe:
    """Returns the recipe of the run that ended with these weights. Any other backbone is its own recipe."""
    for folder in file.parent, backbone:
        with contextlib.suppress(UserError):
            run = Run(folder)
            final = next(run.results_files())
            protocol = storage.read_json(final)["protocol"] if weights and run.exists() else None
            if protocol and protocol["weights_fingerprint"] == weights:
                config = run.config()
                flat = settings.flatten(settings.to_dict(config))
                facts = {k: v for k, v in flat.items() if k != "seed" and not k.startswith(_NOT_RECIPE)}
                # The setting may be "auto", which trains in different types on different machines.
                setting = facts.pop("precision")
                usual = "float32" if setting == "auto" else setting
                facts["training precision"] = protocol.get("training_precision") or usual
                facts |= {
                    f"{name} images": split["fingerprint"] for name, split in run.data()["splits"].items()
                }
                recipe = f"{config.name}:{config.preset}" if config.preset else config.name
                return Recipe(recipe, facts, config.seed)
    return Recipe(backbone, {"weights": weights or backbone})


def _scored(file: epath.Path, rows: Sequence[results.ResultRow]) -> Sequence[Scored | None]:
    """Reads each row's per-episode accuracies from the episodes file beside the results.

    Every row gets None if that file is missing or comes from another evaluation.
    """
    stored = file.with_name(f"{file.stem}-episodes.npz")
    if not storage.exists(stored):
        return [None] * len(rows)
    header, arrays = storage.read_arrays(stored, "episodes")
    if header["rows"] != [{"method": row["method"], "shot": row["shot"]} for row in rows] or any(
        abs(arrays[f"accuracies_{i}"].mean() - row["accuracy"]) > 1e-6 for i, row in enumerate(rows)
    ):
        logger.warning("%s is from another evaluation than %s, so it is not used.", stored, file)
        return [None] * len(rows)

    def digest(shot: int | None) -> str:
        episodes = results.stored_episodes(arrays, shot)
        columns = episodes.support, episodes.support_labels, episodes.query, episodes.query_labels
        return hashlib.sha256(np.hstack(columns).astype(np.int32).tobytes()).hexdigest()

    digests = {shot: digest(shot) for shot in {row["shot"] for row in rows}}
    return [Scored(digests[row["shot"]], arrays[f"accuracies_{i}"]) for i, row in enumerate(rows)]
