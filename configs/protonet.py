"""Prototypical Networks on ResNet-12, as COSOC's authors train them.

    python -m fsljax.main --config configs/protonet.py                        # demo: synthetic scenes
    python -m fsljax.main --config configs/protonet.py:small --data DIR       # real photos, two cores
    python -m fsljax.main --config configs/protonet.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/protonet.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/protonet.py --data DIR             # paper: an accelerator

Measured and published figures are in docs/results.md.
"""

from fsljax.config import AugmentConfig, Config, TrainConfig, ValidationConfig
from fsljax.core.settings import Suggested
from fsljax.presets import LAPTOP, base_config, finetune, padding, shorten
from fsljax.training.objectives import ProtoNet


def get_config(preset: str = "demo") -> Config:
    config = base_config("protonet", preset)
    config.eval.methods = ("proto", "tcpr")
    # 60 epochs of 1,000 episodes, four to a step.
    config.train = TrainConfig(
        ProtoNet(), steps=15_000, batch_size=400, validation=ValidationConfig(every=250)
    )
    if preset in LAPTOP:
        config.train.objective = ProtoNet(way=16, shot=3, queries=3)
        config.train.augment = AugmentConfig(crop="pad", padding=padding(preset))
        steps = {"demo": 600, "small": 1500, "conv4": 8000}[preset]
        shorten(config.train, steps, batch_size=96, learning_rate=0.05)
    elif preset == "finetune":
        config.train.objective = ProtoNet(way=8, shot=3, queries=5)
        finetune(config.train)
    else:
        config.backbone.pooling = Suggested("unit")
    return config
