"""Checks a run's config and data before training, so that a mistake does not surface hours later."""

import logging
import math
from typing import Any

from fsljax.config import Config, EvalConfig, ObjectiveConfig, TrainConfig
from fsljax.core import settings, sharding
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import Sampler
from fsljax.data.survey import warn_if_shrunk
from fsljax.evaluation.compare import Comparison
from fsljax.evaluation.sets import set_of_images
from fsljax.features.method import parse_method
from fsljax.models import Backbone
from fsljax.presets import PUBLISHED
from fsljax.runs import lineage, load_backbone
from fsljax.training.frozen import check_frozen

logger = logging.getLogger(__name__)


def check_config(config: Config) -> Config:
    """Returns a checked copy of `config`, or raises `UserError` if its settings cannot work together."""
    config = settings.checked(config)
    devices = len(sharding.devices())
    earlier = ObjectiveConfig()  # The objective "none", since the first stage follows no other.
    for name, stage in config.stages().items():
        if stage.batch_size % devices:
            # The suggested size must divide evenly among the devices, and hold whole episodes.
            unit = math.lcm(devices, math.prod(stage.objective.episode() or ()))
            raise UserError(
                f"{name}.batch_size is {stage.batch_size}, which {devices} devices cannot share. "
                f"Try --config.{name}.batch_size={stage.batch_size + -stage.batch_size % unit}."
            )
        try:
            stage.objective.check(stage, earlier)
            parse_method(stage.validation.method)
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
        earlier = stage.objective
    if config.pretrain.foreground == "cos":
        raise UserError("COS runs after pretraining. Set train.foreground=cos, not pretrain.foreground.")
    if config.train.enabled and config.train.foreground == "cos":
        if not (config.pretrain.enabled or config.init or config.cos.backbone):
            raise UserError(
                "COS needs a trained backbone: give pretrain an objective, or set --config.init or "
                "--config.cos.backbone."
            )
        if config.cos.top_k > config.cos.crops:
            raise UserError(f"cos.top_k ({config.cos.top_k}) cannot exceed cos.crops ({config.cos.crops}).")
    Comparison.of(config.eval)
    return config


def check_data(config: Config, data: Benchmark, backbone: Backbone, record: dict[str, Any]) -> None:
    """Raises `UserError` unless the data and the backbone suit every stage, including its validation.

    `record` is the description of the data that the run will store as `data.json`.
    """
    if config.eval.image_size:
        backbone.check_size(config.eval.image_size)
    if config.cos.backbone and config.train.enabled and config.train.foreground == "cos":
        load_backbone(config.cos.backbone, backbone.config.image_size)  # Raises if it cannot be loaded.
    protocols = [config.eval]
    for name, stage in config.stages().items():
        check_frozen(backbone, stage.optimizer.frozen_stages)
        images = data.with_boxes("train") if stage.foreground == "boxes" else data["train"]
        if len(images.classes) < 2:
            raise UserError(f"Training needs two classes or more, but {data.name}/train has one.")
        if episode := stage.objective.episode():
            # Building a sampler raises if the data cannot fill an episode.
            Sampler(images.labels, images.classes, *episode, what=f"{data.name}/train")
        if protocol := validation_protocol(config.eval, stage, data):
            protocols.append(protocol)
        elif stage.validation.every:
            logger.warning("%s has no val split, so %s keeps its last checkpoint.", data.name, name)
    for protocol in protocols:
        comparison, final = Comparison.of(protocol), protocol is config.eval
        # Only the final evaluation warns of classes that the backbone was trained on.
        trained_on = lineage(record) if final else {}
        evaluated = set_of_images(data, protocol.split, backbone, comparison.methods, trained_on=trained_on)
        evaluated.warn_if_seen()
        comparison.check(evaluated)
        if final:
            _warn_of_departures(config, data, backbone, comparison, evaluated.source.images)


def _warn_of_departures(
    config: Config, data: Benchmark, backbone: Backbone, comparison: Comparison, images: ImageSet
) -> None:
    """Warns of departures from the published protocols, so that a run is not mistaken for one of them.

    These are a preset that was made for another benchmark, and images too small to take small crops from.
    """
    preset_of = {benchmark: preset for preset, benchmark in PUBLISHED.items()}
    data_preset = preset_of.get(data.dataset.benchmark)
    if data_preset and config.preset in PUBLISHED and data_preset != config.preset and config.stages():
        logger.warning(
            "%s is %s, but the preset %s is made for %s. Its own is --config %s:%s.",
            data.name,
            data.dataset.benchmark,
            config.preset,
            PUBLISHED[config.preset],
            config.name,
            data_preset,
        )
    cropping = any(s.augment.crop == "resized" or s.foreground != "none" for s in config.stages().values())
    cropping |= any(method.needs.views for method in comparison.methods)
    if cropping and not data.dataset.synthetic and data_preset != "cifar":  # CIFAR has no larger originals.
        warn_if_shrunk(images, backbone.config.image_size)


def validation_protocol(test: EvalConfig, stage: TrainConfig, data: Benchmark) -> EvalConfig | None:
    """Returns the settings of a stage's validation episodes, or None if the stage does not validate.

    The way, the queries and the seed are those of `test`. The way is lowered if there are too few validation
    classes.
    """
    if not stage.validation.every or "val" not in data:
        return None
    return EvalConfig(
        methods=(stage.validation.method,),
        split="val",
        way=max(min(test.way, len(data["val"].classes)), 2),
        shots=(stage.validation.shot,),
        queries=test.queries,
        episodes=stage.validation.episodes,
        seed=test.seed,
    )
