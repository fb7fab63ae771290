"""COSOC (Luo et al. 2021): Exemplar pretraining, COS, a cosine classifier with fusion sampling, then SOC.

    python -m fsljax.main --config configs/cosoc.py                        # demo: synthetic scenes
    python -m fsljax.main --config configs/cosoc.py:small --data DIR       # real photos, two cores
    python -m fsljax.main --config configs/cosoc.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/cosoc.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/cosoc.py --data DIR             # paper: an accelerator

`tiered` is the paper's tieredImageNet recipe. `cifar` is `paper` at 32 px, which the paper did not try.
In `finetune` the pretrained backbone takes Exemplar's place, and the training is configs/cosine.py's.
Measured and published figures are in docs/results.md.
"""

from fsljax.config import AugmentConfig, Config, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.core.settings import Suggested
from fsljax.presets import PUBLISHED, base_config, conv4_classifier, conv4_methods, finetune, shorten
from fsljax.training.objectives import Cosine, Exemplar


def get_config(preset: str = "demo") -> Config:
    config = base_config("cosoc", preset)
    if preset != "conv4":
        config.backbone.pooling = Suggested("unit")
    tiered = preset == "tiered"
    config.pretrain = TrainConfig(
        objective=(exemplar := Exemplar()),
        steps=900_000 if tiered else 150_000,
        batch_size=256,
        augment=AugmentConfig(jitter=0.3, strength=0.8, hue=0.2, grey=0.2, blur=0.2),
        optimizer=OptimizerConfig(learning_rate=0.1),
        validation=ValidationConfig(every=10_000 if tiered else 1500),
    )
    config.train = TrainConfig(
        objective=Cosine(),
        steps=120_000 if tiered else 6000,
        batch_size=128,
        foreground="cos",
        optimizer=OptimizerConfig(learning_rate=0.005),
        validation=ValidationConfig(every=3500 if tiered else 300, method="soc", shot=1, episodes=600),
    )
    if preset in PUBLISHED:  # The paper does not say which form of SOC gave its figure.
        config.eval.methods += ("soc@reference", "soc:alpha=0.8@reference")
    if preset == "demo":
        shorten(config.pretrain, steps=1000, batch_size=64, learning_rate=0.05)
        shorten(config.train, steps=600, batch_size=64, learning_rate=0.02)
        exemplar.queue, exemplar.momentum, exemplar.temperature = 1024, 0.99, 0.1
        config.cos.crops = 20
    if preset == "small":
        shorten(config.pretrain, steps=8000, batch_size=64, learning_rate=0.05)
        shorten(config.train, steps=6000, batch_size=64, learning_rate=0.05)
        exemplar.queue, exemplar.momentum, exemplar.temperature = 4096, 0.99, 0.1
    if preset == "conv4":
        shorten(config.pretrain, steps=4000, batch_size=64, learning_rate=0.05)
        exemplar.queue, exemplar.momentum, exemplar.temperature = 4096, 0.99, 0.1
        config.train = conv4_classifier(steps=8000)
        config.train.foreground, config.cos.crops = "cos", 20
        config.eval.methods = conv4_methods()
    if preset == "finetune":
        config.pretrain = TrainConfig()
        finetune(config.train)
        # These settings were chosen on the birds that docs/results.md trains on.
        config.eval.methods += ("crops:14+soc:beta=0.6",)
    return config
