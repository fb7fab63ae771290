"""The linear Baseline (Chen et al. 2019): the recipe of Baseline++, with a linear head.

    python -m fsljax.main --config configs/baseline.py                        # demo
    python -m fsljax.main --config configs/baseline.py:small --data DIR       # two cores
    python -m fsljax.main --config configs/baseline.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/baseline.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/baseline.py --data DIR             # paper: an accelerator

COSOC's authors ran it on ResNet-12, by a recipe that they did not publish.
"""

from fsljax.config import Config
from fsljax.config_files import load_config
from fsljax.training.objectives import LinearBaseline


def get_config(preset: str = "demo") -> Config:
    config = load_config(f"baseline_pp:{preset}")
    config.name, config.train.objective, config.eval.methods = (
        "baseline",
        LinearBaseline(),
        ("linear", "proto"),
    )
    return config
