"""Inference and training steps against PyTorch's, and the training loop against its bare step."""

import contextlib
import dataclasses
import statistics
import tempfile
from collections.abc import Iterator

import jax
import numpy as np
from etils import epath
from flax import nnx

from fsljax.config import Config, TrainConfig
from fsljax.config_files import load_config
from fsljax.core import sharding
from fsljax.data.batches import Batch
from fsljax.models import BackboneConfig, build_backbone
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog, read_metrics
from fsljax.training.loop import Stage, train
from fsljax.training.objective import Objective, Setup
from fsljax.training.step import make_step

from .stages import bare_backbone, photos
from .timing import Effort, Row, installed, race

# Each workload's size in pixels, and its batch on an accelerator.
INFERENCE = {"resnet12": (84, 256), "wrn28_10": (80, 64)}
TRAINING = {"cosine": (84, 128), "exemplar": (84, 256)}


def inference(effort: Effort) -> Iterator[Row]:
    for name, (size, batch) in INFERENCE.items():
        size, batch, calls = effort.pick((16, 2, 1), (size, 16, 1), (size, batch, 2))
        backbone, theirs = build_backbone(BackboneConfig(name, image_size=size)), {"PyTorch": None}
        if installed("torch"):
            from . import rivals

            theirs, parameters = rivals.inference(name, size, batch, calls)
            assert parameters == sum(p.size for p in jax.tree.leaves(nnx.state(backbone, nnx.Param)))
        ours, work = bare_backbone(backbone, batch, calls), f"{name} inference, {size} px, batch {batch}"
        yield race(work, "images", batch * calls, ours, theirs, effort.rounds)


def training(effort: Effort) -> Iterator[Row]:
    config = load_config("cosoc:paper")
    for stage in config.train, config.pretrain:
        size, batch = TRAINING[stage.objective.name]
        config.backbone.image_size, stage.batch_size = effort.pick((16, 4), (size, 16), (size, batch))
        config.backbone.widths = (8,) if effort.tiny else ()
        stage.steps, stage.foreground = effort.pick(4, 8, 300), "none"
        yield (step := _step(config, stage, effort))
        yield _loop(config, stage, step.ours)


def _objective(config: Config, stage: TrainConfig) -> Objective:
    return stage.objective.build(
        Setup(build_backbone(config.backbone), 64, 38_400, stage.augment, nnx.Rngs(0))
    )


def _step(config: Config, stage: TrainConfig, effort: Effort) -> Row:
    """Our step includes its augmentation. PyTorch's does not, since its users do that on the host."""
    name, size, batch = stage.objective.name, config.backbone.image_size, stage.batch_size
    views, calls = stage.objective.views(), effort.pick(1, 1, 10)
    step, state = make_step(_objective(config, stage), stage.optimizer, stage.steps, 0, "auto")
    pixels = np.random.default_rng(0).integers(0, 256, (batch, views, size, size, 3), np.uint8)
    labels = np.arange(batch, dtype=np.int32) % 64
    data = sharding.shard(Batch._make([pixels, np.ones((batch, views), np.float32), labels, labels]))

    def ours() -> None:
        nonlocal state
        for n in range(calls):
            state, _ = step(state, data, np.int32(n))
        jax.block_until_ready(state)

    theirs = {"PyTorch": None}
    if installed("torch"):
        from . import rivals

        theirs = rivals.training(name, size, batch, calls)
    work = f"{name} step, resnet12, {size} px, batch {batch}"
    return race(work, "images", batch * calls, ours, theirs, effort.rounds)


def _loop(config: Config, stage: TrainConfig, bare: float) -> Row:
    """The real loop, with its input workers. Its first half is left out, while they start and run ahead."""
    runtime = dataclasses.replace(config.runtime, log_every=max(stage.steps // 6, 1))
    with tempfile.TemporaryDirectory() as folder:
        run = epath.Path(folder)
        inputs = Stage("train", run, stage, photos(64, 4), 0, {}, runtime=runtime)
        with contextlib.closing(MetricsLog(run)) as log:
            train(_objective(config, stage), inputs, log, Clock())
        laps = [line for line in read_metrics(run) if "input_wait" in line and line["step"] > stage.steps / 2]
    rate = statistics.harmonic_mean(lap["images_per_second"] for lap in laps)
    wait = statistics.mean(lap["input_wait"] for lap in laps)
    work = f"{stage.objective.name} loop from 500 × 375 JPEGs, waiting {wait:.0%} of the time for input"
    return Row(work, "images", rate, {"the bare step": bare})


def compile_rival(name: str) -> None:
    """Leaves one workload in `torch.compile`'s cache on disk."""
    from . import rivals

    if name in TRAINING:
        sides = rivals.training(name, *TRAINING[name], calls=1)
    else:
        sides, _ = rivals.inference(name, *INFERENCE[name], calls=1)
    if rivals.GPU:
        sides["`torch.compile`"]()
