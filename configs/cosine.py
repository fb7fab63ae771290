"""The plain cosine classifier, trained from scratch: COSOC's baseline.

    python -m fsljax.main --config configs/cosine.py                        # demo: synthetic scenes
    python -m fsljax.main --config configs/cosine.py:small --data DIR       # real photos, two cores
    python -m fsljax.main --config configs/cosine.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/cosine.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/cosine.py --data DIR             # paper: an accelerator

`demo`, `small` and `conv4` take as many steps as both training stages of configs/cosoc.py together.
"""

from fsljax.config import Config, TrainConfig, ValidationConfig
from fsljax.core.settings import Suggested
from fsljax.presets import base_config, conv4_classifier, conv4_methods, finetune, shorten
from fsljax.training.objectives import Cosine


def get_config(preset: str = "demo") -> Config:
    config = base_config("cosine", preset)
    if preset != "conv4":
        config.backbone.pooling = Suggested("unit")
    validation = ValidationConfig(every=3500 if preset == "tiered" else 300)
    config.train = TrainConfig(Cosine(), epochs=60, batch_size=128, validation=validation)
    if preset == "demo":
        shorten(config.train, steps=1600, batch_size=64, learning_rate=0.05)
    if preset == "small":
        shorten(config.train, steps=14_000, batch_size=64, learning_rate=0.05)
    if preset == "conv4":
        config.train = conv4_classifier(steps=12_000)
        config.eval.methods = conv4_methods()
    if preset == "finetune":
        finetune(config.train)
    return config
