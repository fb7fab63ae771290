"""Baseline++ (Chen et al. 2019): ResNet-18 at 224 px, with Adam.

    python -m fsljax.main --config configs/baseline_pp.py                        # demo: synthetic scenes
    python -m fsljax.main --config configs/baseline_pp.py:small --data DIR       # real photos, two cores
    python -m fsljax.main --config configs/baseline_pp.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/baseline_pp.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/baseline_pp.py --data DIR             # paper: an accelerator

With no published recipe of their own, `tiered` and `cifar` keep miniImageNet's. `cifar` has a ResNet-12.
Measured and published figures are in docs/results.md.
"""

from fsljax.config import AugmentConfig, Config, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.models import BackboneConfig
from fsljax.presets import LAPTOP, PUBLISHED, base_config, finetune, padding, shorten
from fsljax.training.objectives import BaselinePlusPlus


def get_config(preset: str = "demo") -> Config:
    config = base_config("baseline_pp", preset)
    config.eval.methods = ("head", "tcpr")
    config.train = TrainConfig(
        objective=BaselinePlusPlus(),
        epochs=400,
        batch_size=16,
        augment=AugmentConfig(jitter=1.0, shuffle_jitter=False),
        optimizer=OptimizerConfig("adam", 1e-3, weight_decay=0, schedule="constant"),
        validation=ValidationConfig(every=24_000, keep="last"),
    )
    if preset in ("paper", "tiered"):
        config.backbone = BackboneConfig("resnet18", image_size=224, crop_fraction=224 / 257)
    if preset in LAPTOP:
        # The gains would need far longer to grow from the published scale of 2.
        config.train.objective, config.train.augment.crop = BaselinePlusPlus(scale=10), "pad"
        config.train.augment.padding = padding(preset)
        steps = {"demo": 900, "small": 2400, "conv4": 12_000}[preset]
        shorten(config.train, steps, batch_size=64, learning_rate=0.05)
    if preset == "finetune":
        config.train.objective = BaselinePlusPlus(scale=10)
        finetune(config.train)
    if preset in PUBLISHED:  # The published figures come from the authors' code.
        config.eval.methods += ("head@reference", "tcpr@reference")
    return config
