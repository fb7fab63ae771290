"""What the shipped configs share: each preset's data, input size, backbone and evaluation."""

from fsljax.config import AugmentConfig, Config, EvalConfig, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.core.errors import UserError, check_choice
from fsljax.core.settings import Suggested
from fsljax.models import BackboneConfig
from fsljax.training.objectives import Cosine

PRESETS = ("demo", "small", "paper", "tiered", "cifar", "finetune", "conv4")
LAPTOP = ("demo", "small", "conv4")  # These train Conv-4 from scratch, on a CPU.
PUBLISHED = {"paper": "miniImageNet", "tiered": "tieredImageNet", "cifar": "CIFAR-FS"}  # And their data.

_STATISTICS = {
    "paper": ((0.4712, 0.4499, 0.4031), (0.2726, 0.2634, 0.2794)),
    "tiered": ((0.4783, 0.4564, 0.4101), (0.2634, 0.2577, 0.2709)),
    "cifar": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}


def base_config(name: str, preset: str) -> Config:
    """A config that does not train yet: ResNet-12 for the benchmarks, Conv-4 for two cores, and for
    `finetune` ImageNet's ResNet-18."""
    check_choice("preset", preset, PRESETS)
    config = Config(name=name, preset=preset)
    if preset == "conv4":
        mean, std = _STATISTICS["paper"]
        config.backbone = BackboneConfig(
            "conv4", (64, 64, 64, 64), Suggested("flatten"), mean=mean, std=std, crop_fraction=1.0
        )
    elif preset in LAPTOP:
        widths, pooling = ((24, 48, 64, 96), "mean") if preset == "demo" else ((32, 64, 96, 128), "flatten")
        config.backbone = BackboneConfig("conv4", widths, Suggested(pooling), image_size=32)
        config.eval = EvalConfig(episodes=600 if preset == "demo" else 2000)
    elif preset == "finetune":
        config.init, config.backbone = "timm/resnet18.a1_in1k", BackboneConfig("resnet18", image_size=128)
        config.eval = EvalConfig(episodes=1000)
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


def padding(preset: str) -> int:
    """Returns how far `crop="pad"` shifts an image: the usual 8 pixels at 84 px, and otherwise 4."""
    return 8 if preset in ("paper", "tiered", "conv4") else 4


def conv4_methods() -> tuple[str, ...]:
    """Returns the methods that `cosine:conv4` and `cosoc:conv4` evaluate.

    A flattened map suits only crops that show most of an image. Their least area was chosen on miniImageNet's
    validation classes.
    """
    crops = "crops:7:min_area=0.7"
    return "proto", crops, f"{crops}+soc", "head", "tcpr", "simpleshot"


def conv4_classifier(steps: int) -> TrainConfig:
    """Returns the cosine classifier's stage in the `conv4` preset.

    Conv-4 is too small to fit random resized crops in a few hours, so images are only shifted and flipped.
    That and the flattened map were chosen on miniImageNet's validation classes.
    """
    stage = TrainConfig(
        Cosine(scale=14, fixed=True), augment=AugmentConfig(crop="pad", padding=padding("conv4"))
    )
    shorten(stage, steps, batch_size=64, learning_rate=0.05)
    return stage


def finetune(stage: TrainConfig, steps: int = 100, batch_size: int = 64) -> None:
    """Fits a recipe to a pretrained backbone and two cores.

    With half of ResNet-18 frozen, an image costs 2.2 GFLOP at 128 px, and 100 steps of 64 cost 14 TFLOP.
    The rate was chosen on cub100's validation classes.
    """
    stage.steps, stage.batch_size = steps, batch_size
    warmup = steps // 10  # The head starts at random, and its first gradients are noise.
    stage.optimizer = OptimizerConfig(
        "adamw", 1e-3, weight_decay=0.05, warmup_steps=warmup, frozen_stages=2, head_factor=10
    )
    stage.validation = ValidationConfig(every=steps, episodes=300, keep="last")


def classifier_then_episodes(config: Config, steps: int, batch_size: int) -> None:
    """Fits a recipe of those two stages to two cores. The arguments are the second's."""
    if config.preset == "finetune":
        finetune(config.pretrain, steps=200)
        finetune(config.train, steps, batch_size)
        config.train.optimizer.learning_rate /= 25  # As below. The papers lower it a hundredfold or more.
    else:
        longer = {"demo": 1, "small": 10, "conv4": 15}[config.preset]
        shorten(config.pretrain, 800 * longer, batch_size=64, learning_rate=0.05)
        shorten(config.train, steps * longer, batch_size, learning_rate=2e-3)


def data_is_missing(preset: str) -> UserError:
    """Returns the error for a benchmark's preset that is about to train without `--data`."""
    return UserError(
        f"The preset `{preset}` is the recipe for {PUBLISHED[preset]}, and needs its images: add --data DIR. "
        "For a quick trial, use the preset `demo`. To train this one on the synthetic scenes anyway, add "
        "--data scenes."
    )
