"""Copies a finished stage from another run that had the same inputs, instead of computing it again.

A stage is a pure function of its inputs, so the copy equals what the run would have made. It is a whole copy
and not a link, so either run can be deleted, moved or damaged without harm to the other.
"""

import dataclasses
import logging
import shutil
from collections.abc import Sequence
from typing import Any

from etils import epath

from fsljax.core import settings, sharding, storage
from fsljax.data.benchmark import Benchmark
from fsljax.pipeline.checks import validation_protocol
from fsljax.runs.folder import Run, fixed_settings
from fsljax.training.logs import MetricsLog, read_metrics
from fsljax.weights.checkpoint import Checkpoints

logger = logging.getLogger(__name__)

# The presence of these files marks the boxes, and a checkpoint in a bucket, as complete.
_BOXES, _COMMITTED = "boxes.npz", "commit_success.txt"


@dataclasses.dataclass(frozen=True)
class StageReuse:
    """Lets `run` take finished stages from `others`, whose settings, data and code have been checked."""

    run: Run
    others: Sequence[Run]
    data: Benchmark
    log: MetricsLog

    def take_boxes(self, stage: str) -> None:
        """Copies the foreground boxes that the training stage samples from, if another run has found them."""
        finder = self.run.config().stages()[stage].foreground

        def has_boxes(run: Run) -> bool:
            return sharding.broadcast_from_leader(storage.exists(run.folder / finder / _BOXES))

        if has_boxes(self.run) or not (other := next(filter(has_boxes, self.alike(f"{stage} boxes")), None)):
            return
        logger.info("%s: copying the boxes of %s.", finder, other.folder)
        source, target = other.folder / finder, self.run.folder / finder
        with sharding.refusing_together():
            if sharding.is_leader():
                _copy_folder(source, target, leaving=_BOXES)
                _copy_file(source / _BOXES, target / _BOXES)

    def take_checkpoints(self, stage: str) -> None:
        """Copies a training stage's checkpoints and metrics, if another run has finished that stage."""
        if Checkpoints(self.run.folder / stage).steps():
            return
        for other in self.alike(stage):
            checkpoints = Checkpoints(other.folder / stage)
            progress = checkpoints.newest(checkpoints.progress)
            if progress and progress.finished:
                logger.info("%s: copying the checkpoints of %s.", stage, other.folder)
                with sharding.refusing_together():
                    if sharding.is_leader():
                        self._replay_metrics(other, stage)
                        steps = sorted({progress.kept_step, progress.step})
                        _copy_checkpoints(other.folder / stage, self.run.folder / stage, steps)
                return

    def alike(self, work: str) -> list[Run]:
        """Returns the other runs that have this one's inputs for `work`, as in "train" or "train boxes"."""
        wanted = self._inputs(self.run, work)
        started = [other for other in self.others if sharding.broadcast_from_leader(other.exists())]
        return [other for other in started if self._inputs(other, work) == wanted]

    def _inputs(self, run: Run, work: str) -> dict[str, Any] | None:
        """Returns everything that `work` depends on in a run, or None if the run has no such work."""
        config, record = run.config(), run.data()
        labels_and_stages = ["name", "preset", "pretrain", "cos", "train"]
        inputs: dict[str, Any] = {
            "settings": settings.without(fixed_settings(config), labels_and_stages),
            "images": record["splits"],
            "reading rules": record.get("reading_rules"),  # They decide the validation episodes too.
            "initial weights": record.get("init"),
        }
        for name, stage in config.stages().items():
            inputs[f"{name} boxes"] = stage.foreground, config.cos if stage.foreground == "cos" else None
            if work in inputs:
                return inputs
            inputs[name] = stage, validation_protocol(config.eval, stage, self.data)
            if stage.foreground == "boxes":  # No fingerprint covers the true boxes that lie with the data.
                inputs["true boxes"] = record["path"]
            if work in inputs:
                return inputs
        return None

    def _replay_metrics(self, other: Run, stage: str) -> None:
        """Logs the other run's metrics of this stage as this run's, so that its curves are whole."""
        self.log.begin(stage, resumed_step=0)
        for line in read_metrics(other.folder):
            if line["stage"] == stage:
                self.log.write(line["step"], settings.without(line, ["format", "stage", "step"]))
        self.log.flush()


def _copy_checkpoints(source: epath.Path, target: epath.Path, steps: Sequence[int]) -> None:
    """Copies checkpoints so that an interrupted copy leaves none that looks complete and is not.

    As when Orbax saves one, a local checkpoint is renamed once it is whole, and one in a bucket gets its
    marker file last.
    """
    in_bucket = storage.in_bucket(target)
    drafts = {str(step): target / (str(step) if in_bucket else f"{step}.orbax-copy") for step in steps}
    for step, draft in drafts.items():
        _copy_folder(source / step, draft, leaving=_COMMITTED if in_bucket else None)
    for step, draft in drafts.items():
        if in_bucket:
            _copy_file(source / step / _COMMITTED, draft / _COMMITTED)
        else:
            with storage.translated("rename", draft):
                draft.rename(target / step)


def _copy_folder(source: epath.Path, target: epath.Path, leaving: str | None = None) -> None:
    """Copies a folder and its subfolders, except the file `leaving` at its top."""
    folders, files = storage.entries(source)
    for name in folders:
        _copy_folder(source / name, target / name)
    for name in files:
        if name != leaving:
            _copy_file(source / name, target / name)


def _copy_file(source: epath.Path, target: epath.Path) -> None:
    with storage.reading(source) as original, storage.writing(target) as copy:
        shutil.copyfileobj(original, copy)
