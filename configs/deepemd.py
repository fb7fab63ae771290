"""DeepEMD (Zhang et al. 2020) with nine sampled crops: a linear classifier, then transport on episodes.

    python -m fsljax.main --config configs/deepemd.py                        # demo
    python -m fsljax.main --config configs/deepemd.py:small --data DIR       # two cores
    python -m fsljax.main --config configs/deepemd.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/deepemd.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/deepemd.py --data DIR             # paper: an accelerator

An episode has seven queries a class, so that eight devices can share it. configs/deepemd_grid.py has grids.
"""

from fsljax.config import Config, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.presets import PUBLISHED, base_config, classifier_then_episodes
from fsljax.training.objectives import DeepEmd, LinearBaseline


def get_config(preset: str = "demo") -> Config:
    config = base_config("deepemd", preset)
    config.eval.methods = ("crops:9+deepemd@reference", "crops:9@reference", "proto")
    tenths = tuple(n / 10 for n in range(1, 10))
    config.pretrain = TrainConfig(
        objective=LinearBaseline(),
        epochs=120,
        optimizer=OptimizerConfig(schedule="step", milestones=(0.25, 0.5, 0.75), decay=0.2),
    )
    config.train = TrainConfig(
        objective=DeepEmd(),
        steps=5000,
        batch_size=40,
        optimizer=OptimizerConfig(learning_rate=5e-4, schedule="step", milestones=tenths, decay=0.5),
        validation=ValidationConfig(every=250, method=config.eval.methods[0], shot=1),
    )
    if preset in PUBLISHED:
        config.backbone.mean, config.backbone.std = (0.4914, 0.4824, 0.4467), (0.2471, 0.2435, 0.2616)
    else:
        config.train.objective = DeepEmd(way=4, queries=1)
        classifier_then_episodes(config, steps=160, batch_size=8)
    return config
