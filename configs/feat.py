"""FEAT (Ye et al. 2020) on ResNet-12 with DropBlock: a linear classifier, then attention on episodes.

    python -m fsljax.main --config configs/feat.py                        # demo
    python -m fsljax.main --config configs/feat.py:small --data DIR       # two cores
    python -m fsljax.main --config configs/feat.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/feat.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/feat.py --data DIR             # paper: an accelerator

The first stage is Meta-Baseline's, since the authors start from published weights. They train a model for
each shot. For five, set `train.objective`'s shot=5, weight=0.1 and temperature=32, `train.validation`'s
shot=5, and a batch of 100.
"""

from fsljax.config import AugmentConfig, Config, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.config_files import load_config
from fsljax.presets import PUBLISHED, base_config, classifier_then_episodes
from fsljax.training.objectives import Feat


def get_config(preset: str = "demo") -> Config:
    config = base_config("feat", preset)
    config.eval.methods = ("feat", "proto")
    config.pretrain = load_config("meta_baseline:paper").pretrain
    config.train = TrainConfig(
        objective=Feat(),
        steps=20_000,
        batch_size=80,
        augment=AugmentConfig(crop="center", flip=False),
        optimizer=OptimizerConfig(
            learning_rate=2e-4, schedule="step", milestones=(0.2, 0.4, 0.6, 0.8), decay=0.5
        ),
        validation=ValidationConfig(every=100, method="feat", shot=1, episodes=600),
    )
    if preset in PUBLISHED:
        config.backbone.dropout, config.backbone.drop_block = 0.1, 2 if preset == "cifar" else 5
        config.backbone.squash = False
    else:
        classifier_then_episodes(config, steps=160, batch_size=80)
    config.train.optimizer.head_factor = 10
    return config
