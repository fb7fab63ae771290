"""S2M2 with rotation (Mangla et al. 2020) on WRN-28-10: a rotation phase, then mixup with rotation.

    python -m fsljax.main --config configs/s2m2.py                        # demo: synthetic scenes
    python -m fsljax.main --config configs/s2m2.py:small --data DIR       # real photos, two cores
    python -m fsljax.main --config configs/s2m2.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/s2m2.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/s2m2.py --data DIR             # paper: an accelerator

`cifar` keeps miniImageNet's lengths. Measured and published figures are in docs/results.md.
"""

from fsljax.config import AugmentConfig, Config, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.models import BackboneConfig
from fsljax.presets import LAPTOP, PUBLISHED, base_config, finetune, padding, shorten
from fsljax.training.objectives import S2M2


def phase(objective: S2M2, epochs: int, batch_size: int) -> TrainConfig:
    return TrainConfig(
        objective=objective,
        epochs=epochs,
        batch_size=batch_size,
        augment=AugmentConfig(jitter=1.0, shuffle_jitter=False),
        optimizer=OptimizerConfig("adam", 1e-3, weight_decay=0, schedule="constant"),
        validation=ValidationConfig(every=3000, keep="last"),
    )


def get_config(preset: str = "demo") -> Config:
    config = base_config("s2m2", preset)
    config.eval.methods = ("head", "tcpr")
    config.pretrain = phase(S2M2(mixup=False), epochs=100 if preset == "tiered" else 400, batch_size=64)
    config.train = phase(S2M2(), epochs=50 if preset == "tiered" else 100, batch_size=256)
    if preset in LAPTOP:
        steps = {"demo": 300, "small": 700, "conv4": 4000}[preset]
        shorten(config.pretrain, steps, batch_size=32, learning_rate=2e-3)
        shorten(config.train, steps, batch_size=64, learning_rate=2e-3)
        # SGD at a useful rate lets the unnormalised rotation head wreck the features.
        config.pretrain.optimizer.name = config.train.optimizer.name = "adam"
        config.pretrain.objective, config.train.objective = S2M2(scale=10, mixup=False), S2M2(scale=10)
        config.pretrain.augment.crop = config.train.augment.crop = "pad"
        config.pretrain.augment.padding = config.train.augment.padding = padding(preset)
    elif preset == "finetune":
        finetune(config.pretrain, steps=200, batch_size=16)
        finetune(config.train, steps=200, batch_size=32)
        config.pretrain.objective, config.train.objective = S2M2(scale=10, mixup=False), S2M2(scale=10)
    elif preset == "cifar":
        config.backbone = BackboneConfig("wrn28_10", dropout=0.9, image_size=32, crop_fraction=32 / 36)
    else:
        config.backbone = BackboneConfig("wrn28_10", dropout=0.5, image_size=80, crop_fraction=80 / 92)
    if preset in PUBLISHED:  # The published figures come from the authors' code.
        config.eval.methods += ("head@reference", "tcpr@reference")
    return config
