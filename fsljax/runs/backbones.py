"""Finds a backbone by what the user calls it: a run, a stage, a file or a Hugging Face name."""

import dataclasses
import logging
from typing import Any

from etils import epath
from flax import nnx

from fsljax import weights
from fsljax.config import Config
from fsljax.core import sharding, storage
from fsljax.core.errors import UserError
from fsljax.models import Backbone, build_backbone
from fsljax.runs.folder import Run
from fsljax.runs.lineage import find_run, training_splits
from fsljax.weights import hub

logger = logging.getLogger(__name__)


def load_backbone(
    source: epath.PathLike, image_size: int | None = None, *, reopening: bool = False
) -> Backbone:
    """Loads a backbone from a run's folder or one of its stages, a weights file or a Hugging Face name.

    `fsljax.weights.load_weights` describes `reopening`.
    """
    run, stage = find_run(source)
    if run is None:
        return weights.load_weights(source, image_size=image_size, reopening=reopening)
    config = run.config_for_inference()
    # A run that only evaluates has no checkpoint. A run of imported weights has a checkpoint but no data.
    if config.data.path and not config.stages() and not stage:
        return first_backbone(config, run).adjust(image_size)
    backbone, _ = run.backbone(stage)
    backbone.trained_size = run.data().get("trained_size", backbone.trained_size)
    return backbone.adjust(image_size)


def first_backbone(config: Config, run: Run | None = None) -> Backbone:
    """Returns the backbone that a run starts from: the weights in `config.init`, or else random ones.

    If `run` already exists, the weights have the Hugging Face revision, the pooling and the preprocessing
    that it began with.
    """
    if not config.init:
        return build_backbone(config.backbone, config.seed)
    if run and run.exists():
        backbone = _as_begun(config.init, run).adjust(config.backbone.image_size)
    else:
        backbone = load_backbone(config.init).adjust(**config.backbone.adjustments())
    about = backbone.config
    logger.info(
        "Start:   %s (%s, %s pooling, %d px)", config.init, about.name, about.pooling, about.image_size
    )
    return backbone


def _as_begun(source: str, run: Run) -> Backbone:
    """Loads the initial weights of an existing run, as they were read when the run began."""
    # Format 1 has no "init" record, and always kept the weights' own pooling.
    began, record = run.config_for_inference().backbone, run.data().get("init", {})
    revision = record["revision"] if record.get("source") == source else None
    # Only release 0.2 read the models of timm and transformers without their rounding of the crop.
    earlier = began.crop_rounding == "none"
    if revision:
        backbone = weights.load_weights(source, revision=revision, reopening=earlier)
    else:
        backbone = load_backbone(source, reopening=earlier)
    if earlier and backbone.earlier_config:
        backbone.config = backbone.earlier_config
    backbone.config = dataclasses.replace(backbone.config, crop_rounding=began.crop_rounding)
    return backbone.adjust(pooling=began.pooling if record else None)


def origin(config: Config, run: Run) -> dict[str, Any]:
    """Returns what `data.json` records about the initial weights.

    That is the classes that they were trained on and, for a new run, their source and revision.
    """
    if not config.init:
        return {"inherited": {}}
    if run.exists():
        return {"inherited": training_splits(config.init)}
    revision = hub.download(config.init).name if hub.is_name(config.init) else ""
    return {"inherited": training_splits(config.init), "init": {"source": config.init, "revision": revision}}


def import_weights(
    source: str, workdir: epath.PathLike, dataset: str = "mini", publisher: str | None = None
) -> None:
    """Creates a run whose only checkpoint holds the weights in `source`."""
    from fsljax.weights.checkpoint import Checkpoints, Progress, backbone_only

    backbone = weights.load_weights(source, dataset=dataset, publisher=publisher)
    run = Run(workdir)
    if storage.exists(run.folder) and (not storage.is_dir(run.folder) or any(storage.entries(run.folder))):
        raise UserError(f"{run.folder} is not empty. Import into a new folder.")
    config = Config(name="imported", backbone=backbone.config, init=source)
    config.data.path = ""
    record = {"path": "", "splits": {}, "trained_size": backbone.trained_size}
    with run.claimed(config, record | origin(config, run)):
        progress = Progress(
            backbone=dataclasses.asdict(backbone.config),
            made_from={"weights": weights.fingerprint(backbone)},
            steps=0,
        )
        Checkpoints(run.folder / "train").save(
            backbone_only(sharding.replicate(nnx.state(backbone))), progress
        )
