"""DeepEMD on the cells of a 2×2 and a 3×3 grid.

    python -m fsljax.main --config configs/deepemd_grid.py                        # demo
    python -m fsljax.main --config configs/deepemd_grid.py:small --data DIR       # two cores
    python -m fsljax.main --config configs/deepemd_grid.py:finetune --data DIR    # the same, pretrained
    python -m fsljax.main --config configs/deepemd_grid.py:conv4 --data DIR       # hours, at 84 px
    python -m fsljax.main --config configs/deepemd_grid.py --data DIR             # paper: an accelerator

The rest is configs/deepemd.py.
"""

from fsljax.config import Config
from fsljax.config_files import load_config
from fsljax.training.objectives import DeepEmd


def get_config(preset: str = "demo") -> Config:
    config = load_config(f"deepemd:{preset}")
    assert isinstance(config.train.objective, DeepEmd)
    config.name, config.eval.methods = "deepemd_grid", ("grid+deepemd", "grid", "proto")
    config.train.objective.grids = (2, 3)
    config.train.validation.method, config.train.validation.shot = "grid+deepemd", 1
    return config
