"""A run's stages in order. Those that are finished are not done again."""

import contextlib
import dataclasses
from typing import Any

from etils import epath

from fsljax.config import Config
from fsljax.core import preemption, settings, sharding, storage
from fsljax.core.errors import StorageError, UserError
from fsljax.pipeline import stages
from fsljax.pipeline.checks import check_config, validation_protocol
from fsljax.pipeline.evaluation import evaluation_stage, validator
from fsljax.pipeline.foreground import foreground_stage
from fsljax.runs import Run, differences, first_backbone
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog
from fsljax.weights.checkpoint import Checkpoints

__all__ = ["evaluate_run", "run"]


def run(config: Config, workdir: epath.PathLike) -> dict[str, Any]:
    """Trains and evaluates, or resumes doing so. Returns the content of the results file."""
    config, folder = check_config(config), Run(workdir)
    folder.check_config(config)
    with stages.started(config, folder), contextlib.ExitStack() as held:
        data, backbone, record = stages.open_inputs(config, folder)
        # Validation keeps to the episodes that the run began with, or its best accuracy would mean nothing.
        first = folder.config().eval if folder.exists() else config.eval
        held.enter_context(folder.claimed(config, record))
        held.enter_context(preemption.watch())
        log, objective = held.enter_context(contextlib.closing(MetricsLog(folder.folder))), None
        for name, stage in config.stages().items():
            fusion = foreground_stage(config, stage, folder, data, backbone)
            protocol = validation_protocol(first, stage, data)
            validate = validator(protocol, data, config.precision) if protocol else None
            objective = stages.training_stage(
                config, name, folder, data["train"], backbone, objective, fusion, validate, log, Clock()
            )
            backbone = objective.backbone
        with stages.evaluating():
            content = evaluation_stage(config, folder, data, backbone, resuming=True)
        if sharding.is_leader():
            # The results are written. A cache that stays costs only room.
            with contextlib.suppress(StorageError), storage.translated("remove", folder.cache):
                folder.cache.rmtree(missing_ok=True)
        return content


def evaluate_run(config: Config, workdir: epath.PathLike) -> dict[str, Any]:
    """Restores the run's backbone and evaluates it. Only `eval` and `precision` may differ from the run's."""
    config, folder = settings.checked(config), Run(workdir)
    if changes := differences(dataclasses.replace(folder.config(), precision=config.precision), config):
        raise UserError(f"--mode eval can change only --config.eval and the precision, but {changes}.")
    if not config.data.path:
        raise UserError(f"{workdir} holds imported weights. Use `fsljax evaluate DATA --backbone {workdir}`.")
    with stages.started(config, folder), stages.evaluating():
        if names := list(config.stages()):
            backbone, progress = folder.backbone()
            finished = progress.finished and bool(Checkpoints(folder.folder / names[-1]).steps())
        else:
            backbone, finished = first_backbone(config, folder), True
        data = stages.open_data(config, folder)
        folder.check_data(data.describe(config.eval.split))
        return evaluation_stage(config, folder, data, backbone, resuming=False, finished=finished)
