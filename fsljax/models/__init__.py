"""Backbones and heads in Flax NNX."""

from collections.abc import Callable

from flax import nnx

from fsljax.core.errors import UserError, check_choice
from fsljax.models.backbone import POOLINGS, Backbone, BackboneConfig
from fsljax.models.conv4 import Conv4
from fsljax.models.dinov2 import DinoV2
from fsljax.models.resnet import ResNet18, ResNet50
from fsljax.models.resnet12 import ResNet12
from fsljax.models.wrn import WideResNet

__all__ = ["BACKBONES", "Backbone", "BackboneConfig", "build_backbone"]

BACKBONES: dict[str, Callable[..., Backbone]] = {
    "conv4": Conv4,
    "dinov2": DinoV2,
    "resnet12": ResNet12,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "wrn28_10": WideResNet,
}


def build_backbone(config: BackboneConfig, seed: int = 0) -> Backbone:
    """An untrained backbone."""
    check_choice("backbone", config.name, BACKBONES)
    check_choice("pooling", config.pooling, POOLINGS)
    if config.pooling == "token" and config.name != "dinov2":
        raise UserError(f"{config.name} has no class token. Choose the pooling mean, unit or flatten.")
    backbone = BACKBONES[config.name](config, rngs=nnx.Rngs(seed))
    if config.image_size < backbone.min_size:
        raise UserError(
            f"{config.name} needs an image size of at least {backbone.min_size}, not {config.image_size}."
        )
    return backbone
