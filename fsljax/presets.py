"""What the shipped configs share: each preset's data, input size, backbone and evaluation."""

from fsljax.config import Config, EvalConfig, OptimizerConfig, TrainConfig
from fsljax.core.errors import check_choice
from fsljax.core.settings import Suggested
from fsljax.models import BackboneConfig

PRESETS = ("demo", "small", "paper", "tiered", "cifar")
LAPTOP = ("demo", "small")

_STATISTICS = {
    "paper": ((0.4712, 0.4499, 0.4031), (0.2726, 0.2634, 0.2794)),
    "tiered": ((0.4783, 0.4564, 0.4101), (0.2634, 0.2577, 0.2709)),
    "cifar": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}


def base_config(name: str, preset: str) -> Config:
    """A config that does not train yet: ResNet-12 for the benchmarks, and Conv-4 for two cores."""
    check_choice("preset", preset, PRESETS)
    config = Config(name=name, preset=preset)
    if preset in LAPTOP:
        widths, pooling = ((24, 48, 64, 96), "mean") if preset == "demo" else ((32, 64, 96, 128), "flatten")
        config.backbone = BackboneConfig("conv4", widths, Suggested(pooling), image_size=32)
        config.eval = EvalConfig(episodes=600 if preset == "demo" else 2000)
    else:
        mean, std = _STATISTICS[preset]
        config.backbone = BackboneConfig(
            "resnet12", image_size=32 if preset == "cifar" else 84, mean=mean, std=std
        )
        config.eval = EvalConfig(repeats=5)
    return config


def shorten(stage: TrainConfig, steps: int, batch_size: int, learning_rate: float) -> None:
    """Fits a published recipe to two cores. A short run gains from SGD with a decaying rate."""
    stage.steps, stage.batch_size = steps, batch_size
    stage.optimizer = OptimizerConfig(learning_rate=learning_rate)
    stage.validation.every, stage.validation.episodes = -(-steps // 2), 300
