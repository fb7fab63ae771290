"""Finds the classes that a backbone has been trained on, over all the runs that led to it."""

from typing import Any

from etils import epath

from fsljax.core import storage
from fsljax.runs.folder import Run
from fsljax.weights import hub
from fsljax.weights.export import read_training_splits


def find_run(source: epath.PathLike) -> tuple[Run | None, str | None]:
    """Returns the run and the stage that `source` points to. Each is None if `source` names none."""
    path = storage.locate(source)
    if hub.is_name(source):
        return None, None
    if (run := Run(path)).exists():
        return run, None
    if path.name in ("pretrain", "train") and (run := Run(path.parent)).exists():
        return run, path.name
    return None, None


def training_splits(source: epath.PathLike) -> dict[str, Any]:
    """Returns the splits that the weights in `source` were trained with, if those were recorded."""
    run, _ = find_run(source)
    return lineage(run.data()) if run else read_training_splits(source)


def lineage(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the splits in a run's `data.json`, and under "earlier" what its initial weights had seen.

    The "earlier" entry lists the training classes of all previous runs, and their "marks": the digests of a
    few images of each class. A run of imported weights has no splits, and returns those that it inherited.
    """
    inherited = record.get("inherited", {})
    if not record["splits"]:
        return inherited
    trained = [inherited[name] for name in ("train", "earlier") if name in inherited]
    earlier = {key: [item for split in trained for item in split[key]] for key in ("classes", "marks")}
    return record["splits"] | {"earlier": earlier}
