"""The steps that a run shares with its rehearsal (`--mode check`): opening the inputs, and training."""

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
from fsljax.core.user_code import is_ours
from fsljax.data import survey
from fsljax.data.batches import Fusion
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import WHOLE, ImageSet
from fsljax.models import Backbone, build_backbone
from fsljax.pipeline.checks import check_data
from fsljax.runs import Run, first_backbone, origin
from fsljax.runs.folder import own_code
from fsljax.training import memory
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog
from fsljax.training.loop import Stage, train
from fsljax.training.objective import Objective, Setup
from fsljax.training.step import trace_step

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def started(config: Config, folder: Run) -> Iterator[None]:
    """Logs the run's preset, data, devices and folder, and uses its compilation cache within the block."""
    synthetic = " (synthetic)" if config.data.path.partition(":")[0] == "scenes" else ""
    logger.info("Preset:  %s:%s\nData:    %s%s", config.name, config.preset, config.data.path, synthetic)
    logger.info("Devices: %s\nFolder:  %s", sharding.describe(), folder.folder)
    cache = config.runtime.compilation_cache
    with compiled.keep_in(cache) if cache else contextlib.nullcontext():
        yield


def open_data(config: Config, folder: Run) -> Benchmark:
    """Opens the run's data, and splits it by class if it has no splits. A resumed run keeps its splits."""
    data = Benchmark(config.data, stored=folder.data() if folder.exists() else None)
    splits = folder.data()["splits"] if folder.exists() else {}
    if data.unsplit:
        stored = {name: split["classes"] for name, split in splits.items()}
        if set().union(*stored.values()) == set(data.dataset.splits[WHOLE].classes):
            data.use_split(stored)
        else:
            data.split_by_class(config.eval.way)
    elif splits:  # Ignore a split that was added since the run began, because it would change validation.
        known = {name: images for name, images in data.dataset.splits.items() if name in splits}
        data.dataset = dataclasses.replace(data.dataset, splits=known)
    return data


class DataCache:
    """Keeps the data set that was opened last, so that the runs of a sweep read its images only once."""

    def __init__(self) -> None:
        self._key: object = None
        self._data: Benchmark | None = None

    def open(self, config: Config, folder: Run) -> Benchmark:
        """Returns the run's data as `open_data` does, and opens it only if it may differ from the last."""
        # An existing run has stored its splits, and a new run's splits may depend on the way.
        key = dataclasses.replace(config.data), folder.data() if folder.exists() else config.eval.way
        if self._data is None or key != self._key:
            self._data = None  # Free its images before reading the next ones.
            self._data, self._key = open_data(config, folder), key
        return self._data


def open_inputs(
    config: Config, folder: Run, datasets: DataCache | None = None
) -> tuple[Benchmark, Backbone, dict[str, Any]]:
    """Opens and checks the inputs. Returns the data, the initial backbone and the content of `data.json`.

    This updates `config` in place, with the data's resolved path and, for a new run, the architecture of the
    initial weights.
    """
    data = (datasets or DataCache()).open(config, folder)
    backbone = first_backbone(config, folder)
    if config.init and not folder.exists():
        config.backbone = backbone.config  # The run records the architecture that it really has.
    config.data.path = data.dataset.path
    record = data.describe() | origin(config, folder)
    check_data(config, data, backbone, record)
    return data, backbone, record


def trace_own_objectives(config: Config, backbone: Backbone, data: Benchmark) -> None:
    """Traces a step of each stage without running it, so that a mistake in a user's objective shows at once.

    This changes `backbone`, and does nothing if all the objectives are built in.
    """
    if all(is_ours(stage.objective) for stage in config.stages().values()):
        return
    objective = None
    for stage in config.stages().values():
        setup = Setup(
            backbone=backbone,
            classes=len(data["train"].classes),
            images=len(data["train"]),
            augment=stage.augment,
            rngs=nnx.Rngs(0),
            earlier=objective,
        )
        objective = stage.objective.build(setup)
        trace_step(objective, stage)
        backbone = objective.backbone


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
    """Runs or resumes the stage `name`, and returns its objective with the weights of the kept checkpoint.

    `earlier` is the objective of the previous stage, if there was one.
    """
    stage = config.stages()[name]
    # The two stages get different seeds, so that they do not draw the same batches.
    seed = (2 * config.seed + (1 if name == "train" else 0)) % 2**31
    if stage.from_scratch:
        backbone = build_backbone(backbone.config, config.seed)
    # A checkpoint is resumed only if these fingerprints match. Random initial weights and COS's probabilities
    # are left out: they follow from the other inputs, but another device or version of JAX rounds them
    # differently.
    made_from = {"data": survey.fingerprint(images)} | own_code(stage.objective, backbone)
    if (earlier or config.init) and not stage.from_scratch:
        made_from["weights"] = weights.fingerprint(backbone)
    if fusion and stage.foreground == "cos":
        made_from["COS boxes"] = storage.checksum(fusion.boxes)
    elif fusion:
        made_from["boxes"] = fusion.fingerprint()
    # Step n folds n into the same key, so the objective's initial weights use a number that no step reaches.
    rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(seed), 2**31 - 1))
    setup = Setup(
        backbone=backbone,
        classes=len(images.classes),
        images=len(images),
        augment=stage.augment,
        rngs=rngs,
        earlier=earlier,
    )
    objective = stage.objective.build(setup)
    inputs = Stage(
        name=name,
        run=folder.folder,
        config=stage,
        images=images,
        seed=seed,
        made_from=made_from,
        fusion=fusion,
        validate=validate,
        precision=config.precision,
        runtime=config.runtime,
    )
    train(objective, inputs, log, clock)
    return objective


def evaluating() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which running out of memory raises a `UserError` with advice for evaluation."""
    return memory.fitting("eval", "Lower --config.eval.image_size, or ask for fewer --config.eval.methods.")
