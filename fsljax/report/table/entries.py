"""Reads the rows of results files, with the facts that decide which rows may be pooled or paired."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.run_files import RunFiles
from fsljax.data.episode_files import episode_arrays, stored_episodes
from fsljax.report.table.recipes import Recipe, RecipeFinder

logger = logging.getLogger(__name__)

ResultRow = dict[str, Any]  # An item of a results file's "results".


class Scored(NamedTuple):
    """A method's accuracy on each episode, which allows paired comparisons across files."""

    episodes: str  # A digest of the episodes' image indices and labels.
    accuracies: Float[np.ndarray, " episode"]


@dataclasses.dataclass(frozen=True, eq=False)
class ResultEntry:
    """One row of a results file, with its protocol and the recipe of its backbone."""

    file: epath.Path | None  # None for results that were not read from a file.
    row: ResultRow
    protocol: dict[str, Any]
    recipe: Recipe
    scored: Scored | None = None
    code: str | None = None  # A fingerprint of the user's own parts among the file's methods.


def read_entries(paths: Sequence[epath.PathLike]) -> list[ResultEntry]:
    """Reads every row of these results files, and of the results files in these runs' folders."""
    recipes = RecipeFinder()
    return [entry for path in paths for file in _files(path) for entry in _entries(file, recipes)]


def _files(path: epath.PathLike) -> list[epath.Path]:
    place = storage.locate(path)
    if not storage.exists(place):
        raise UserError(f"There is no run or results file {path}.")
    if not storage.is_dir(place):
        return [place]
    names = RunFiles(place).results_files()
    first = next(names)
    files = [first] if storage.exists(first) else []
    files.extend(itertools.takewhile(storage.exists, names))
    if not files:
        raise UserError(f"{path} holds no results.json. Finish the run, or name a file that --json wrote.")
    return files


def _entries(file: epath.Path, recipes: RecipeFinder) -> Iterator[ResultEntry]:
    content = storage.read_json(file)
    rows = content.get("results")
    if not (isinstance(rows, list) and rows and "protocol" in content):
        raise UserError(f"{file} holds no results. Give a run, or a file from `fsljax evaluate --json`.")
    protocols = [content["protocol"], *content["protocol"].get("further_data", ())]
    for row, scored in zip(rows, _scored(file, rows), strict=True):
        protocol = next((p for p in protocols if p.get("data") == row.get("data")), protocols[0])
        yield ResultEntry(
            file=file,
            row=row,
            protocol=protocol,
            recipe=recipes.find(file, str(row["backbone"]), protocol.get("weights_fingerprint")),
            scored=scored,
            code=content.get("made_from", {}).get("code"),
        )


def _scored(file: epath.Path, rows: Sequence[ResultRow]) -> Sequence[Scored | None]:
    """Reads each row's per-episode accuracies from the episodes file beside the results.

    Every row gets None if that file is missing or comes from another evaluation.
    """
    stored = file.with_name(f"{file.stem}-episodes.npz")
    if not storage.exists(stored):
        return [None] * len(rows)
    header, arrays = storage.read_arrays(stored, "episodes", skip=("predictions_", "labels"))
    if header["rows"] != [{"method": row["method"], "shot": row["shot"]} for row in rows] or any(
        abs(arrays[f"accuracies_{i}"].mean() - row["accuracy"]) > 1e-6 for i, row in enumerate(rows)
    ):
        logger.warning("%s is from another evaluation than %s, so it is not used.", stored, file)
        return [None] * len(rows)

    def digest(shot: int | None) -> str:
        hashed = hashlib.sha256()
        for array in episode_arrays(stored_episodes(arrays, shot)).values():
            hashed.update(np.ascontiguousarray(array, np.int32).data)
        return hashed.hexdigest()

    digests = {shot: digest(shot) for shot in {row["shot"] for row in rows}}
    return [Scored(digests[row["shot"]], arrays[f"accuracies_{i}"]) for i, row in enumerate(rows)]
