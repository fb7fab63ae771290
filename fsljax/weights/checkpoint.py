"""A stage's Orbax checkpoints: one folder for each step, of which the best and the last two are kept.

A checkpoint has three items. `backbone` and `training` are flat dicts of arrays by dotted name, so the
backbone can be restored without the objective that trained it. `progress` is JSON.
"""

import dataclasses
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from etils import epath
from flax import nnx
from orbax.checkpoint import v1 as orbax

from fsljax.core import sharding, storage
from fsljax.core.errors import UserError
from fsljax.models import BACKBONES, Backbone, BackboneConfig

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclasses.dataclass
class Progress:
    backbone: dict[str, Any]  # Its `BackboneConfig`.
    made_from: dict[str, Any]
    steps: int
    step: int = 0
    kept_step: int = 0  # The checkpoint that stands for the stage: the best so far, or else the latest.
    best_accuracy: float | None = None

    @property
    def finished(self) -> bool:
        return self.step == self.steps


class Damaged(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    folder: epath.Path

    def steps(self) -> list[int]:
        """Newest first. Orbax names a local folder once it is complete; in a bucket it adds a marker."""
        paths = (
            [path for path in self.folder.iterdir() if path.name.isdecimal()] if self.folder.is_dir() else []
        )
        if storage.in_bucket(self.folder):
            paths = [path for path in paths if (path / "commit_success.txt").exists()]
        return sharding.agree(sorted((int(path.name) for path in paths), reverse=True))

    def save(self, state: Any, progress: Progress, before: Progress | None = None) -> None:
        """The checkpoint `before` stays as a fallback, with the one that was best when it was written."""
        items: dict[str, Any] = {name: arrays for name, arrays in _items(state).items() if arrays}
        items["progress"] = {"format": storage.FORMAT, **dataclasses.asdict(progress)}
        try:
            orbax.save_checkpointables(self.folder / str(progress.step), items, overwrite=True)
        except Exception as error:  # TensorStore and Orbax report a full disk with many types.
            raise UserError(
                f"Cannot write a checkpoint in {self.folder}: {_brief(error)}\nThe earlier ones are intact. "
                "If the disk is full, make room and run the same command again."
            ) from error
        self._prune({step for each in (progress, before or progress) for step in (each.step, each.kept_step)})

    def progress(self, step: int) -> Progress:
        stored = storage.check_format(
            self._load(step, {"progress": None})["progress"], self.folder / str(step)
        )
        return Progress(**{name: value for name, value in stored.items() if name != "format"})

    def restore(self, step: int, like: T) -> T:
        """On this process's devices, however many wrote it."""
        targets = jax.tree.map(_target, {name: arrays for name, arrays in _items(like).items() if arrays})
        loaded = self._load(step, targets)
        return jax.tree.map_with_path(lambda path, _: loaded[_place(path)[0]][_place(path)[1]], like)

    def newest(self, read: Callable[[int], T]) -> T | None:
        """`read(step)` for the newest checkpoint that is not damaged."""
        steps = self.steps()
        for step in steps:
            try:
                return read(step)
            except Damaged as error:
                if step == steps[-1]:
                    raise Damaged(
                        f"{error}\nNo good one is left. Move {self.folder} away to redo it."
                    ) from error
                logger.warning("%s\nGoing back to the one before.", error)
        return None

    def load_backbone(self, step: int) -> Backbone:
        config = BackboneConfig.from_dict(self.progress(step).backbone)
        graph, state = nnx.split(nnx.eval_shape(lambda: BACKBONES[config.name](config, rngs=nnx.Rngs(0))))
        return nnx.merge(graph, self.restore(step, backbone_only(state))["params"]["backbone"])

    def _load(self, step: int, targets: dict[str, Any]) -> dict[str, Any]:
        try:
            return orbax.load_checkpointables(self.folder / str(step), targets)
        except Exception as error:
            raise Damaged(f"Cannot read the checkpoint {self.folder / str(step)}: {_brief(error)}") from error

    def _prune(self, wanted: set[int]) -> None:
        if sharding.is_leader():
            for path in list(self.folder.iterdir()):
                if re.match(r"\d+(\.orbax.*)?$", path.name) and path.name not in map(str, wanted):
                    path.rmtree()
        sharding.barrier("pruned")


def backbone_only(state: nnx.State) -> dict[str, Any]:
    """A backbone's variables, placed as they are in a training state."""
    return {"params": {"backbone": state}}


def _place(path: tuple[Any, ...]) -> tuple[str, str]:
    names = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value").split(".")
    if names[0] in ("params", "rest") and names[1] == "backbone":
        return "backbone", ".".join(names[2:])
    return "training", ".".join(names)


def _items(state: Any) -> dict[str, dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {"backbone": {}, "training": {}}
    for path, array in jax.tree.leaves_with_path(state):
        item, name = _place(path)
        items[item][name] = array
    return items


def _target(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding.replicated())


def _brief(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
