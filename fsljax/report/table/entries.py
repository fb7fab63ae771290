"""Rows of results files, each with what decides whether it may be pooled or paired with another."""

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
    """How a backbone was made. Backbones are seeds of one recipe if all of their `facts` agree."""

    name: str
    facts: dict[str, Any]
    seed: int | None = None


class Scored(NamedTuple):
    episodes: str  # A digest of their images and labels.
    accuracies: Float[np.ndarray, " episode"]


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    file: epath.Path
    row: results.Row
    protocol: dict[str, Any]
    recipe: Recipe
    scored: Scored | None
    code: str | None  # A fingerprint of the user's own parts among the file's methods.


def read_entries(paths: Sequence[str]) -> list[Entry]:
    return [entry for path in paths for file in _files(path) for entry in _entries(file)]


def _files(path: str) -> list[epath.Path]:
    if not storage.exists(place := storage.locate(path)):
        raise UserError(f"There is no run or results file {path}.")
    if not storage.is_dir(place):
        return [place]
    first, later = next(names := Run(place).results_files()), itertools.takewhile(storage.exists, names)
    if not (files := [first] * storage.exists(first) + list(later)):
        raise UserError(f"{path} holds no results.json. Finish the run, or name a file that --json wrote.")
    return files


def _entries(file: epath.Path) -> Iterator[Entry]:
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
        yield Entry(file, row, protocol, recipes[backbone], scored, content.get("made_from", {}).get("code"))


def _recipe(file: epath.Path, backbone: str, weights: str | None) -> Recipe:
    """That of the run which ended with these weights. Any other backbone is a recipe of its own."""
    for folder in file.parent, backbone:
        with contextlib.suppress(UserError):
            final = next((run := Run(folder)).results_files())
            if (
                weights
                and run.exists()
                and storage.read_json(final)["protocol"]["weights_fingerprint"] == weights
            ):
                config = run.config()
                flat = settings.flatten(settings.to_dict(config))
                facts = {k: v for k, v in flat.items() if k != "seed" and not k.startswith(_NOT_RECIPE)}
                facts |= {
                    f"{name} images": split["fingerprint"] for name, split in run.data()["splits"].items()
                }
                return Recipe(config.name + f":{config.preset}" * bool(config.preset), facts, config.seed)
    return Recipe(backbone, {"weights": weights or backbone})


def _scored(file: epath.Path, rows: Sequence[results.Row]) -> Sequence[Scored | None]:
    """From the episodes that lie beside the results, if they are really theirs."""
    if not storage.exists(stored := file.with_name(f"{file.stem}-episodes.npz")):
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
