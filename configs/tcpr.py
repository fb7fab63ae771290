"""TCPR (Xu et al. 2022): train a backbone, build the bank of base features, and evaluate.

    python -m fsljax.main --config configs/tcpr.py                        # demo: synthetic scenes
    python -m fsljax.main --config configs/tcpr.py:small --data DIR       # real photos, two cores
    python -m fsljax.main --config configs/tcpr.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/tcpr.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/tcpr.py --data DIR             # paper: an accelerator

The accelerator presets train S2M2 on WRN-28-10, the backbone of the paper's headline. `demo`, `small`
and `conv4` train a cosine classifier on Conv-4, and `finetune` on ImageNet's ResNet-18.
Measured and published figures are in docs/results.md.
"""

from fsljax.config import AugmentConfig, Config, TrainConfig
from fsljax.config_files import load_config
from fsljax.presets import PUBLISHED, base_config, conv4_classifier, finetune, shorten
from fsljax.training.objectives import Cosine


def get_config(preset: str = "demo") -> Config:
    config = load_config(f"s2m2:{preset}") if preset in PUBLISHED else base_config("tcpr", preset)
    config.name = "tcpr"
    config.eval.methods = ("head", "tcpr", "tcpr-support", "tcpr-transductive", "simpleshot", "proto", "auto")
    if preset in PUBLISHED:  # The published figures come from the authors' code.
        config.eval.methods += tuple(f"{method}@reference" for method in config.eval.methods[:4])
    if preset == "demo":
        config.train = TrainConfig(Cosine())
        shorten(config.train, steps=1000, batch_size=64, learning_rate=0.05)
    if preset == "small":
        config.backbone.widths, config.backbone.crop_fraction = (64, 64, 64, 64), 1.0
        config.train = TrainConfig(Cosine(scale=14, fixed=True), augment=AugmentConfig(crop="pad"))
        shorten(config.train, steps=18_000, batch_size=64, learning_rate=0.05)
    if preset == "conv4":
        config.train = conv4_classifier(steps=12_000)
    if preset == "finetune":
        config.train = TrainConfig(Cosine())
        finetune(config.train)
    return config
