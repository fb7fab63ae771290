"""Runs the stages of a run in order: pretraining, the foreground search, training and evaluation.

Each stage stores its result in the run's folder. Starting a run again skips the stages that are finished, and
resumes the one that was interrupted.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from etils import epath

from fsljax.config import Config
from fsljax.core import preemption, settings, sharding, storage
from fsljax.core.errors import StorageError, UserError
from fsljax.pipeline import stages
from fsljax.pipeline.checks import check_config, validation_protocol
from fsljax.pipeline.evaluation import evaluation_stage, validator
from fsljax.pipeline.foreground import foreground_stage
from fsljax.pipeline.reuse import StageReuse
from fsljax.runs import Run, differences, first_backbone
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog
from fsljax.weights.checkpoint import Checkpoints

__all__ = ["evaluate_run", "run"]


def run(
    config: Config,
    workdir: epath.PathLike,
    *,
    others: Sequence[Run] = (),
    datasets: stages.DataCache | None = None,
) -> dict[str, Any]:
    """Trains and evaluates, or resumes doing so. Returns the content of the results file.

    A sweep passes its `others` runs, whose finished stages this one may copy, and the data that they share.
    """
    config = check_config(config)
    folder = Run(workdir)
    folder.check_config(config)
    with stages.started(config, folder), contextlib.ExitStack() as held:
        data, backbone, record = stages.open_inputs(config, folder, datasets)
        # `eval` may change when a run is resumed. Validation keeps the settings that the run began with,
        # because accuracies on different episodes could not be compared to choose the best checkpoint.
        original_eval = folder.config().eval if folder.exists() else config.eval
        held.enter_context(folder.claimed(config, record))
        held.enter_context(preemption.watch())
        log = held.enter_context(contextlib.closing(MetricsLog(folder.folder)))
        reuse = StageReuse(run=folder, others=others, data=data, log=log)
        objective = None
        for name, stage in config.stages().items():
            reuse.take_boxes(name)
            reuse.take_checkpoints(name)
            fusion = foreground_stage(config, stage, folder, data, backbone)
            protocol = validation_protocol(original_eval, stage, data)
            validate = validator(protocol, data, config.precision) if protocol else None
            objective = stages.training_stage(
                config,
                name,
                folder,
                images=data["train"],
                backbone=backbone,
                earlier=objective,
                fusion=fusion,
                validate=validate,
                log=log,
                clock=Clock(),
            )
            backbone = objective.backbone
        with stages.evaluating():
            content = evaluation_stage(config, folder, data, backbone, resuming=True)
        if sharding.is_leader():
            # The results are already written, so a failure to remove the cache only wastes disk space.
            with contextlib.suppress(StorageError), storage.translated("remove", folder.cache):
                folder.cache.rmtree(missing_ok=True)
        preemption.stop_if_requested()  # A late signal must still stop a caller that has more runs to do.
        return content


def check_evaluable(config: Config, folder: Run) -> None:
    """Raises `UserError` unless `folder` holds a run that `evaluate_run` can evaluate with `config`."""
    if changes := differences(dataclasses.replace(folder.config(), precision=config.precision), config):
        raise UserError(f"--mode eval can change only --config.eval and the precision, but {changes}.")
    if not config.data.path:
        where = folder.folder
        raise UserError(f"{where} holds imported weights. Use `fsljax evaluate DATA --backbone {where}`.")


def evaluate_run(
    config: Config, workdir: epath.PathLike, *, datasets: stages.DataCache | None = None
) -> dict[str, Any]:
    """Restores the run's backbone and evaluates it. Only `eval` and `precision` may differ from the run's."""
    config = settings.checked(config)
    folder = Run(workdir)
    check_evaluable(config, folder)
    with stages.started(config, folder), stages.evaluating():
        if names := list(config.stages()):
            backbone, progress = folder.backbone()
            finished = progress.finished and bool(Checkpoints(folder.folder / names[-1]).steps())
        else:  # A run without training stages evaluates its initial weights.
            backbone, finished = first_backbone(config, folder), True
        data = (datasets or stages.DataCache()).open(config, folder)
        folder.check_data(data.describe(config.eval.split))
        return evaluation_stage(config, folder, data, backbone, resuming=False, finished=finished)
