"""Meta-Baseline (Chen et al. 2021) on the narrow ResNet-12: a linear classifier, then episodes.

    python -m fsljax.main --config configs/meta_baseline.py                        # demo
    python -m fsljax.main --config configs/meta_baseline.py:small --data DIR       # two cores
    python -m fsljax.main --config configs/meta_baseline.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/meta_baseline.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/meta_baseline.py --data DIR             # paper: an accelerator

The authors train a model for each shot. For five, add --config.train.objective.shot=5,
--config.train.validation.shot=5 and --config.train.batch_size=400. They use 84 px copies, and `tiered` keeps
miniImageNet's recipe.
"""

from fsljax.config import AugmentConfig, Config, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.presets import PUBLISHED, base_config, classifier_then_episodes
from fsljax.training.objectives import LinearBaseline, MetaBaseline


def get_config(preset: str = "demo") -> Config:
    config = base_config("meta_baseline", preset)
    config.eval.methods = ("meta-baseline", "proto")
    config.pretrain = TrainConfig(
        objective=LinearBaseline(),
        epochs=100,
        optimizer=OptimizerConfig(nesterov=False, schedule="step", milestones=(0.9,)),
        validation=ValidationConfig(every=3000, keep="last"),
    )
    config.train = TrainConfig(
        objective=MetaBaseline(),
        steps=4000,
        batch_size=320,
        augment=AugmentConfig(crop="center", flip=False),
        optimizer=OptimizerConfig(learning_rate=1e-3, nesterov=False, schedule="constant"),
        validation=ValidationConfig(every=200, method="meta-baseline", shot=1),
    )
    if preset in PUBLISHED:
        config.backbone.widths, config.backbone.crop_fraction = (64, 128, 256, 512), 1.0
        config.backbone.image_size = min(config.backbone.image_size, 80)
    else:
        classifier_then_episodes(config, steps=160, batch_size=80)
    return config
