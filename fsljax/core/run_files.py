"""Reads what a run's folder says about itself. Unlike `fsljax.runs`, this does not import JAX."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from fsljax.core import storage

logger = logging.getLogger(__name__)

# These settings and groups may change when a run is resumed. Data is recognised by its fingerprint, not by
# its path.
MAY_CHANGE = ("eval", "runtime", "data.path")


class RunFiles:
    """The JSON files in the folder of one training run, which need not exist yet."""

    def __init__(self, folder: epath.PathLike):
        self.folder = storage.locate(folder)

    def exists(self) -> bool:
        """Returns whether the folder holds a run.

        A Hugging Face model has a config.json, but no data.json.
        """
        return storage.exists(self.folder / "config.json") and storage.exists(self.folder / "data.json")

    def stored_config(self) -> dict[str, Any]:
        """Reads `config.json` as nested dictionaries, which lack any setting that a later release added."""
        stored = storage.read_json(self.folder / "config.json")
        del stored["format"]
        return stored

    def data(self) -> dict[str, Any]:
        """Reads `data.json`, which records each split's classes and fingerprint."""
        return storage.read_json(self.folder / "data.json")

    def results_files(self) -> Iterator[epath.Path]:
        """Yields, without end, the paths that results files can have, in the order in which they are used."""
        yield self.folder / "results.json"
        yield from (self.folder / f"results-{number}.json" for number in itertools.count(2))

    def has_results(self) -> bool:
        return storage.exists(next(self.results_files()))


def expand_sweeps(paths: Iterable[str], only_finished: bool = False) -> list[str]:
    """Replaces each folder of runs, such as a sweep's, by those runs."""
    expanded = []
    for path in paths:
        runs = runs_in(path)
        if only_finished and (finished := [run for run in runs if RunFiles(run).has_results()]):
            for run in sorted(set(runs) - set(finished)):
                logger.warning("%s has no results yet, so it is left out.", run)
            runs = finished
        expanded += runs or [path]
    return expanded


def runs_in(path: epath.PathLike) -> list[str]:
    """Returns the runs in a folder that is not itself a run, with the shortest names first.

    A default name grows with each override, so the unchanged recipe comes first and is a table's baseline.
    """
    place = RunFiles(path)
    if not storage.is_dir(path) or place.exists() or place.has_results():
        return []
    subfolders, _ = storage.entries(path)
    names = sorted(subfolders, key=lambda name: (len(name), name))
    return [str(run.folder) for name in names if (run := RunFiles(place.folder / name)).exists()]
