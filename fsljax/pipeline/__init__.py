"""A run's stages in order. Those that are finished are not done again."""

import logging
from typing import Any

import jax
from etils import epath
from flax import nnx

from fsljax import weights
from fsljax.config import Config
from fsljax.core import preemption, settings, sharding, storage
from fsljax.core.errors import UserError
from fsljax.data import survey
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import WHOLE
from fsljax.models import build_backbone
from fsljax.pipeline.checks import check_config, check_data, validation_protocol
from fsljax.pipeline.evaluation import evaluation_stage, validator
from fsljax.pipeline.foreground import foreground_stage
from fsljax.runs import Run, differences, first_backbone, training_splits
from fsljax.training.loop import Stage, train
from fsljax.training.objective import Objective, Setup
from fsljax.weights.checkpoint import Checkpoints

__all__ = ["evaluate_run", "run", "EvalConfig", "compare", "Opener", "Backbone"]

logger = logging.getLogger(__name__)


def run(config: Config, workdir: epath.PathLike) -> dict[str, Any]:
    """Trains and evaluates, or resumes doing so. Returns the content of the results file."""
    config, folder = check_config(config), Run(workdir)
    folder.check_config(config)
    _start(config, folder)
    data, backbone = _open(config, folder), first_backbone(config)
    config.data.path = data.dataset.path
    record = data.describe() | {"inherited": training_splits(config.init) if config.init else {}}
    check_data(config, data, backbone, record)
    # Validation keeps to the episodes that the run began with, or its best accuracy would mean nothing.
    first = folder.config().eval if folder.exists() else config.eval

    with folder.claimed(config, record), preemption.watch():
        objective: Objective | None = None
        for name, stage in config.stages().items():
            images, seed = data["train"], (2 * config.seed + (name == "train")) % 2**31
            fusion = foreground_stage(config, stage, folder, data, backbone)
            if stage.from_scratch:
                backbone = build_backbone(backbone.config, config.seed)
            made_from = {
                "weights": weights.fingerprint(backbone),
                "data": survey.fingerprint(images),
                "boxes": fusion.fingerprint() if fusion else "",
            }
            rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(seed), 2**31 - 1))
            setup = Setup(backbone, len(images.classes), len(images), stage.augment, rngs, objective)
            objective = stage.objective.build(setup)
            protocol = validation_protocol(first, stage, data)
            validate = validator(protocol, data) if protocol else None
            inputs = images, seed, made_from, fusion, validate, config.precision, config.runtime
            train(objective, Stage(name, folder.folder, stage, *inputs))
            backbone = objective.backbone
        content = evaluation_stage(config, folder, data, backbone, resuming=True)
        if sharding.is_leader():
            folder.cache.rmtree(missing_ok=True)
        return content


def evaluate_run(config: Config, workdir: epath.PathLike) -> dict[str, Any]:
    """Restores the run's backbone and evaluates it. `config` may differ from the run's in `eval` alone."""
    config, folder = settings.checked(config), Run(workdir)
    if changes := differences(folder.config(), config):
        raise UserError(f"--mode eval can change only --config.eval settings, but {changes}.")
    if not config.data.path:
        raise UserError(f"{workdir} holds imported weights. Use `fsljax evaluate DATA --backbone {workdir}`.")
    _start(config, folder)
    if stages := list(config.stages()):
        backbone, progress = folder.backbone()
        finished = progress.finished and bool(Checkpoints(folder.folder / stages[-1]).steps())
    else:
        backbone, finished = first_backbone(config), True
    data = _open(config, folder)
    folder.check_data(data.describe(config.eval.split))
    return evaluation_stage(config, folder, data, backbone, resuming=False, finished=finished)


def _start(config: Config, folder: Run) -> None:
    if config.runtime.compilation_cache:
        jax.config.update("jax_compilation_cache_dir", str(storage.locate(config.runtime.compilation_cache)))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    synthetic = " (synthetic)" if config.data.path.partition(":")[0] == "scenes" else ""
    logger.info("Preset:  %s:%s\nData:    %s%s", config.name, config.preset, config.data.path, synthetic)
    logger.info("Devices: %s\nFolder:  %s", sharding.describe(), folder.folder)


def _open(config: Config, folder: Run) -> Benchmark:
    data = Benchmark(config.data)
    if data.unsplit:
        splits = folder.data()["splits"] if folder.exists() else {}
        stored = {name: split["classes"] for name, split in splits.items()}
        if set().union(*stored.values()) == set(data.dataset.splits[WHOLE].classes):
            data.use_split(stored)
        else:
            data.split_by_class(config.eval.way)
    return data
