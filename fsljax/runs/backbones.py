"""Finds a backbone by what the user calls it: a run, a stage, a file or a Hugging Face name."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath
from flax import nnx

from fsljax.runs import lock
from fsljax.core import settings
from fsljax.core import sharding
from fsljax.core import storage
from fsljax import weights
from fsljax.weights.checkpoint import Checkpoints, Progress, backbone_only
from fsljax.config import Config
from fsljax.core.errors import UserError
from fsljax.features import Features, load_features
from fsljax.models import Backbone, build_backbone
from fsljax.weights.export import read_training_splits

from fsljax.runs.folder import Run


def load_backbone(source: epath.PathLike, image_size: int | None = None) -> Backbone:
    """From a run's folder or one of its stages, a weights file, or a Hugging Face name."""
    path = storage.locate(source)
    if Run(path).exists():
        config = Run(path).config()
        # A run that only evaluates has no checkpoint. Imported weights have one, and no data.
        idle = config.data.path and not config.stages()
        backbone = first_backbone(config) if idle else Run(path).backbone()[0]
    elif Run(path.parent).exists() and path.name in ("pretrain", "train"):
        backbone, _ = Run(path.parent).backbone(path.name)
    else:
        return weights.load_weights(source, image_size=image_size)
    return resized(backbone, image_size)


def first_backbone(config: Config) -> Backbone:
    """What a run starts from."""
    if config.init:
        return load_backbone(config.init, config.backbone.image_size)
    return build_backbone(config.backbone, config.seed)


def resized(backbone: Backbone, image_size: int | None) -> Backbone:
    if image_size and image_size < backbone.min_size:
        raise UserError(
            f"This backbone needs an image size of at least {backbone.min_size}, not {image_size}."
        )
    backbone.config = dataclasses.replace(
        backbone.config, image_size=image_size or backbone.config.image_size
    )
    return backbone


def import_weights(source: str, workdir: epath.PathLike, dataset: str = "mini") -> None:
    """Makes a run whose one checkpoint holds these weights."""
    backbone, run = weights.load_weights(source, dataset=dataset), Run(workdir)
    if run.folder.exists() and (not run.folder.is_dir() or any(run.folder.iterdir())):
        raise UserError(f"{run.folder} is not empty. Import into a new folder.")
    config = Config(name="imported", backbone=backbone.config, init=source)
    config.data.path = ""
    with run.claimed(config, {"path": "", "splits": {}, "inherited": read_training_splits(source)}):
        progress = Progress(
            dataclasses.asdict(backbone.config), {"weights": weights.fingerprint(backbone)}, 0
        )
        Checkpoints(run.folder / "train").save(
            backbone_only(sharding.replicate(nnx.state(backbone))), progress
        )
