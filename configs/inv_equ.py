"""Inv-Equ (Rizve et al. 2021) on ResNet-12 with DropBlock: a teacher, then a distilled student.

    python -m fsljax.main --config configs/inv_equ.py                        # demo: synthetic scenes
    python -m fsljax.main --config configs/inv_equ.py:small --data DIR       # real photos, two cores
    python -m fsljax.main --config configs/inv_equ.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/inv_equ.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/inv_equ.py --data DIR             # paper: an accelerator

For the teacher alone, add --config.train.objective=none. Figures are in docs/results.md.
"""

from fsljax.config import AugmentConfig, Config, OptimizerConfig, TrainConfig, ValidationConfig
from fsljax.core.settings import Suggested
from fsljax.presets import LAPTOP, PUBLISHED, base_config, finetune, padding, shorten
from fsljax.training.objectives import InvEqu


def generation(preset: str, distil: bool) -> TrainConfig:
    epochs, drops = (60, (30, 40, 50)) if preset == "tiered" else (65, (60,))
    milestones = tuple(drop / epochs for drop in drops)
    stage = TrainConfig(
        objective=InvEqu(distil, negatives=512 if preset in LAPTOP else 6400),
        epochs=epochs,
        batch_size=64 if preset == "cifar" else 32,
        augment=AugmentConfig(crop="pad", padding=padding(preset), jitter=1.0),
        optimizer=OptimizerConfig(learning_rate=0.05, nesterov=False, schedule="step", milestones=milestones),
        validation=ValidationConfig(every=6000, keep="last"),
    )
    if preset in LAPTOP:
        steps = {"demo": 200, "small": 2000, "conv4": 3000}[preset]
        shorten(stage, steps, batch_size=12, learning_rate=3e-3)
        stage.optimizer.name, stage.optimizer.weight_decay = "adam", 0
    if preset == "finetune":
        stage.objective = InvEqu(distil, negatives=512, fresh=False)
        finetune(stage, steps=100, batch_size=8)
    return stage


def get_config(preset: str = "demo") -> Config:
    config = base_config("inv_equ", preset)
    config.eval.methods = ("logistic", "head", "tcpr")
    config.pretrain, config.train = generation(preset, distil=False), generation(preset, distil=True)
    config.backbone.crop_fraction = 1.0
    if preset in LAPTOP:
        config.backbone.pooling = Suggested("mean")
    elif preset in PUBLISHED:
        config.backbone.dropout, config.backbone.drop_block = 0.1, 2 if preset == "cifar" else 5
        config.eval.methods += ("logistic:c=5", "head@reference", "tcpr@reference")  # The published rows.
    if preset in ("paper", "tiered"):  # The authors use one set of pixel statistics for both.
        config.backbone.mean, config.backbone.std = (0.47214, 0.45331, 0.40996), (0.27718, 0.26775, 0.28449)
    return config
