"""Each backbone's inference and training step, against PyTorch's with and without autocast."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from fsljax.config import TrainConfig
from fsljax.config_files import load_config
from fsljax.core import resources, sharding
from fsljax.data.batches import Batch
from fsljax.models import BackboneConfig, build_backbone
from fsljax.models.precision import computing_in
from fsljax.training.objective import Objective, Setup
from fsljax.training.step import first_state, make_step

from .stages import bare_backbone
from .timing import Effort, Row, Side, installed, race_each


class Workload(NamedTuple):
    task: str  # "inference", or the name of an objective.
    backbone: str
    size: int
    batch: int

    def __str__(self) -> str:
        task = self.task if self.task == "inference" else f"{self.task} step"
        return f"{self.backbone} {task}, {self.size} px, batch {self.batch}"


_ON_A_CPU = [
    Workload(task, *network)
    for task in ("cosine", "inference")
    for network in (("conv4", 84, 64), ("resnet12", 84, 16), ("resnet18", 128, 32), ("wrn28_10", 80, 8))
]
_ON_A_CPU.insert(2, Workload("exemplar", "resnet12", 84, 16))
_ON_AN_ACCELERATOR = [
    Workload("cosine", "resnet12", 84, 128),
    Workload("exemplar", "resnet12", 84, 256),
    Workload("inference", "resnet12", 84, 256),
    Workload("inference", "wrn28_10", 80, 64),
]
_TINY = [Workload("exemplar", "conv4", 16, 4), Workload("inference", "conv4", 16, 4)]


def workloads(tiny: bool = False) -> list[Workload]:
    return _TINY if tiny else _ON_AN_ACCELERATOR if sharding.on_accelerator() else _ON_A_CPU


def _dtypes() -> list[str]:
    """An accelerator is timed in its default type alone, and a CPU in each that it has instructions for."""
    if sharding.on_accelerator():
        return ["bfloat16"]
    return ["float32", "bfloat16"] if resources.multiplies_bfloat16() else ["float32"]


def _rivals(work: Workload, calls: int, weights: int | None = None) -> dict[str, Side | None]:
    if not installed("torch"):
        return {"PyTorch": None}
    from . import rivals

    # Equal numbers of weights show that the two networks are the same.
    assert weights in (None, sum(p.numel() for p in rivals.backbone(work.backbone).parameters()))
    return rivals.sides(*work, calls=calls, dtypes=_dtypes())


def inference(effort: Effort) -> Iterator[Row]:
    for work in workloads(effort.tiny):
        if work.task == "inference":
            backbone, calls = (
                build_backbone(BackboneConfig(work.backbone, image_size=work.size)),
                effort.pick(1, 1, 4),
            )
            weights = sum(p.size for p in jax.tree.leaves(nnx.state(backbone, nnx.Param)))
            ours = {
                f"{work}, {dtype}": bare_backbone(computing_in(dtype, backbone), work.batch, calls)
                for dtype in _dtypes()
            }
            yield from race_each(
                "images", work.batch * calls, ours, _rivals(work, calls, weights), effort.rounds
            )


def training(effort: Effort) -> Iterator[Row]:
    """Our step includes its augmentation. PyTorch's does not, since its users do that on the host."""
    stages = {stage.objective.name: stage for stage in load_config("cosoc:paper").stages().values()}
    for work in workloads(effort.tiny):
        if work.task in stages:
            stage, calls = stages[work.task], effort.pick(1, 1, 10)
            stage.batch_size, config = work.batch, BackboneConfig(work.backbone, image_size=work.size)
            ours = {f"{work}, {dtype}": bare_step(config, stage, dtype, calls) for dtype in _dtypes()}
            yield from race_each("images", work.batch * calls, ours, _rivals(work, calls), effort.rounds)


def build_objective(config: BackboneConfig, stage: TrainConfig) -> Objective:
    return stage.objective.build(Setup(build_backbone(config), 64, 38_400, stage.augment, nnx.Rngs(0)))


def bare_step(config: BackboneConfig, stage: TrainConfig, precision: str, calls: int) -> Side:
    """Trains on one batch that is cropped already, and on the device."""
    objective, shape = build_objective(config, stage), (stage.batch_size, stage.objective.views())
    step = make_step(objective, stage.optimizer, steps=1000, seed=0, precision=precision)
    step = jax.jit(step, donate_argnums=0, out_shardings=sharding.replicated())
    state = sharding.replicate(first_state(objective, stage.optimizer))
    pixels = np.random.default_rng(0).integers(
        0, 256, (*shape, config.image_size, config.image_size, 3), np.uint8
    )
    labels = np.arange(stage.batch_size, dtype=np.int32) % 64
    batch = sharding.shard(Batch(pixels, np.ones(shape, np.float32), labels, labels))

    def run() -> None:
        nonlocal state
        for n in range(calls):
            state, _ = step(state, batch, np.int32(n))
        jax.block_until_ready(state)

    return run


def compile_rival(index: int) -> None:
    """Leaves one workload in `torch.compile`'s cache on disk."""
    from . import rivals

    for side in rivals.sides(*_ON_AN_ACCELERATOR[index], calls=1, dtypes=["bfloat16"]).values():
        side()
