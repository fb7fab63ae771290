"""RFS (Tian et al. 2020) on ResNet-12 with DropBlock: a linear classifier, then a distilled student.

    python -m fsljax.main --config configs/rfs.py                        # demo
    python -m fsljax.main --config configs/rfs.py:small --data DIR       # two cores
    python -m fsljax.main --config configs/rfs.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/rfs.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/rfs.py --data DIR             # paper: an accelerator

For the teacher alone, add --config.train.objective=none. `tiered` keeps miniImageNet's recipe.
The authors fit their head to five augmented copies of the support. `logistic:c=5` has that weaker penalty.
"""

from fsljax.config import (
    AugmentConfig,
    Config,
    ObjectiveConfig,
    OptimizerConfig,
    TrainConfig,
    ValidationConfig,
)
from fsljax.config_files import load_config
from fsljax.presets import LAPTOP, finetune, padding, shorten
from fsljax.training.objectives import LinearBaseline, Rfs


def generation(objective: ObjectiveConfig, preset: str) -> TrainConfig:
    stage = TrainConfig(
        objective=objective,
        epochs=100,
        batch_size=64,
        augment=AugmentConfig(crop="pad", padding=8 if preset == "finetune" else padding(preset), jitter=1.0),
        optimizer=OptimizerConfig(learning_rate=0.05, nesterov=False, schedule="step", milestones=(0.6, 0.8)),
        validation=ValidationConfig(every=6000, keep="last"),
    )
    if preset in LAPTOP:
        steps = {"demo": 600, "small": 6000, "conv4": 12_000}[preset]
        shorten(stage, steps, batch_size=64, learning_rate=0.05)
    if preset == "finetune":
        finetune(stage, steps=200)
    return stage


def get_config(preset: str = "demo") -> Config:
    config = load_config(f"inv_equ:{preset}")  # Its backbone and pixel statistics are those of RFS.
    config.name, config.eval.methods = "rfs", ("logistic:c=5", "logistic", "proto")
    student = Rfs(fresh=preset != "finetune")
    config.pretrain, config.train = generation(LinearBaseline(), preset), generation(student, preset)
    return config
