"""What a run and its rehearsal share: opening its inputs, and one training stage."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from fsljax import weights
from fsljax.config import Config
from fsljax.core import compiled, sharding, storage
from fsljax.core.registry import code_fingerprint
from fsljax.data import survey
from fsljax.data.batches import Fusion
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import WHOLE, ImageSet
from fsljax.models import Backbone, build_backbone
from fsljax.pipeline.checks import check_data
from fsljax.runs import Run, first_backbone, origin
from fsljax.training import memory
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog
from fsljax.training.loop import Stage, train
from fsljax.training.objective import Objective, Setup

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def started(config: Config, folder: Run) -> Iterator[None]:
    """Says what runs where. JAX uses the config's compilation cache until the end, and then its own again."""
    synthetic = " (synthetic)" if config.data.path.partition(":")[0] == "scenes" else ""
    logger.info("Preset:  %s:%s\nData:    %s%s", config.name, config.preset, config.data.path, synthetic)
    logger.info("Devices: %s\nFolder:  %s", sharding.describe(), folder.folder)
    cache = config.runtime.compilation_cache
    with compiled.keep_in(cache) if cache else contextlib.nullcontext():
        yield


def open_data(config: Config, folder: Run) -> Benchmark:
    data = Benchmark(config.data, resuming=folder.exists())
    splits = folder.data()["splits"] if folder.exists() else {}
    if data.unsplit:
        stored = {name: split["classes"] for name, split in splits.items()}
        if set().union(*stored.values()) == set(data.dataset.splits[WHOLE].classes):
            data.use_split(stored)
        else:
            data.split_by_class(config.eval.way)
    elif splits:  # A split that has appeared since the run began would change how it validates.
        known = {name: images for name, images in data.dataset.splits.items() if name in splits}
        data.dataset = dataclasses.replace(data.dataset, splits=known)
    return data


def open_inputs(config: Config, folder: Run) -> tuple[Benchmark, Backbone, dict[str, Any]]:
    """The checked data and first backbone, and what the run stores as `data.json`."""
    data, backbone = open_data(config, folder), first_backbone(config, folder)
    if config.init and not folder.exists():
        config.backbone = backbone.config  # The run records the architecture that it really has.
    config.data.path = data.dataset.path
    record = data.describe() | origin(config, folder)
    check_data(config, data, backbone, record)
    return data, backbone, record


def training_stage(
    config: Config,
    name: str,
    folder: Run,
    images: ImageSet,
    backbone: Backbone,
    earlier: Objective | None,
    fusion: Fusion | None,
    validate: Callable[[Backbone], float] | None,
    log: MetricsLog,
    clock: Clock,
) -> Objective:
    """The trained objective, as it was at the kept checkpoint."""
    stage, seed = config.stages()[name], (2 * config.seed + (name == "train")) % 2**31
    if stage.from_scratch:
        backbone = build_backbone(backbone.config, config.seed)
    # Random weights and COS's probabilities are left out. They follow from the rest, but another device or
    # version of JAX rounds them differently.
    made_from = {"data": survey.fingerprint(images), "code": code_fingerprint(stage.objective)}
    if (earlier or config.init) and not stage.from_scratch:
        made_from["weights"] = weights.fingerprint(backbone)
    if fusion and stage.foreground == "cos":
        made_from["COS boxes"] = storage.checksum(fusion.boxes)
    elif fusion:
        made_from["boxes"] = fusion.fingerprint()
    rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(seed), 2**31 - 1))
    setup = Setup(backbone, len(images.classes), len(images), stage.augment, rngs, earlier)
    objective = stage.objective.build(setup)
    inputs = images, seed, made_from, fusion, validate, config.precision, config.runtime
    train(objective, Stage(name, folder.folder, stage, *inputs), log, clock)
    return objective


def evaluating() -> contextlib.AbstractContextManager[None]:
    return memory.fitting("eval", "Lower --config.eval.image_size, or ask for fewer --config.eval.methods.")
