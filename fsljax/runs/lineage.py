"""Which classes a backbone has been trained on, over all the runs that led to it."""

from typing import Any

from etils import epath

from fsljax.core import storage
from fsljax.runs.folder import Run
from fsljax.weights import hub
from fsljax.weights.export import read_training_splits


def find_run(source: epath.PathLike) -> tuple[Run | None, str | None]:
    """The run that a backbone's name points to, if any, and the stage if it names one."""
    path = storage.locate(source)
    if hub.is_name(source):
        return None, None
    if (run := Run(path)).exists():
        return run, None
    if path.name in ("pretrain", "train") and (run := Run(path.parent)).exists():
        return run, path.name
    return None, None


def training_splits(source: epath.PathLike) -> dict[str, Any]:
    """What the weights that `load_backbone` would read were trained on, where that is recorded."""
    run, _ = find_run(source)
    return lineage(run.data()) if run else read_training_splits(source)


def lineage(record: dict[str, Any]) -> dict[str, Any]:
    """A run's splits and, as `earlier`, every class that its first weights had been trained on."""
    inherited = record.get("inherited", {})
    if not record["splits"]:
        return inherited
    trained = [inherited[name] for name in ("train", "earlier") if name in inherited]
    earlier = {key: [item for split in trained for item in split[key]] for key in ("classes", "marks")}
    return record["splits"] | {"earlier": earlier}
