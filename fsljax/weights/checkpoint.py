"""A stage's Orbax checkpoints: one folder for each step, of which the best and the last two are kept.

A checkpoint has three items. `backbone` and `training` are flat dicts of arrays by dotted name, so the
backbone can be restored without the objective that trained it. `progress` is JSON, with every checksum.
"""

import dataclasses
import json
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import jax
import numpy as np
from etils import epath
from flax import nnx
from jax.experimental import multihost_utils

from fsljax.core import settings, sharding, storage
from fsljax.core.errors import DamagedFile, StorageError, UserError
from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.weights import checkpoint_items

logger = logging.getLogger(__name__)
T = TypeVar("T")

_COMMITTED = "commit_success.txt"
_RETRY_SECONDS = (1, 5)  # After a failed save to a bucket. Its clients have retried each request already.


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


class Checkpoints:
    """Every host makes the same calls, and gets the same answer or the same kind of error.

    Leaving it as a context waits for a save that is under way.
    """

    def __init__(self, folder: epath.Path):
        self.folder = folder
        self._skipped: set[int] = set()
        self._saving: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.wait()
        elif self._saving and issubclass(kind, Exception):
            self._saving.exception()  # The other hosts may not be here to agree with.

    def steps(self) -> list[int]:
        """Newest first. Orbax names a local folder once it is complete; in a bucket it adds a marker."""
        steps = []
        with sharding.refusing_together():
            if sharding.is_leader():
                steps = [int(name) for name in storage.entries(self.folder)[0] if name.isdecimal()]
                if storage.in_bucket(self.folder):
                    steps = [step for step in steps if storage.exists(self._path(step) / _COMMITTED)]
        return sharding.agree(sorted(steps, reverse=True))

    def save(self, state: Any, progress: Progress) -> None:
        self.start_saving(jax.tree.map(np.asarray, state), progress, progress)
        self.wait()

    def start_saving(self, state: Any, progress: Progress, before: Progress) -> None:
        """Writes NumPy arrays in the background, once the previous save has ended.

        The checkpoint `before` stays as a fallback, with the one that was best when it was written.
        """
        self.wait()
        if sharding.is_leader():  # Every host holds the whole state.
            wanted = {step for each in (progress, before) for step in (each.step, each.kept_step)}
            writer = ThreadPoolExecutor(1, "fsljax-checkpoint")
            self._saving = writer.submit(self._save, _items(state), dataclasses.asdict(progress), wanted)
            writer.shutdown(wait=False)

    def check(self) -> None:
        """Raises if the last save has failed, without waiting for it."""
        with sharding.refusing_together():
            if self._saving and self._saving.done():
                self._saving.result()

    def wait(self) -> None:
        if self._saving:
            self._saving.exception()
        self.check()

    def progress(self, step: int) -> Progress:
        def read() -> Progress:
            stored = self._progress(step)
            return Progress(**{field.name: stored[field.name] for field in dataclasses.fields(Progress)})

        return self._together(step, read)

    def latest(self) -> Progress | None:
        """For those who use a stage's result. With an earlier checkpoint they would get another answer."""
        return self.progress(steps[0]) if (steps := self.steps()) else None

    def restore(self, step: int, like: T) -> T:
        """On this process's devices, however many wrote it."""
        loaded = self._together(step, lambda: self._arrays(step, _items(like)))
        return sharding.replicate(jax.tree.map_with_path(lambda path, _: loaded[_place(path)], like))

    def newest(self, read: Callable[[int], T]) -> T | None:
        """`read(step)` for the newest checkpoint that is not damaged. Any other error is raised."""
        steps = self.steps()
        for step in steps:
            try:
                return read(step)
            except DamagedFile as error:
                if step == steps[-1]:
                    raise DamagedFile(
                        f"{error} No good one is left. Move {self.folder} away to train it again."
                    ) from error
                self._skipped.add(step)
                logger.warning("%s Going back from step %d to the one before.", error, step)
        return None

    def load_backbone(self, step: int) -> Backbone:
        config = settings.from_dict(BackboneConfig, self.progress(step).backbone, "backbone.")
        graph, state = nnx.split(build_backbone(config, abstract=True))
        return nnx.merge(graph, self.restore(step, backbone_only(state))["params"]["backbone"])

    def _path(self, step: int) -> epath.Path:
        return self.folder / str(step)

    def _progress(self, step: int) -> dict[str, Any]:
        stored = checkpoint_items.read_progress(self._path(step))
        if stored["step"] != step:
            raise checkpoint_items.damaged(self._path(step), f"it holds step {stored['step']}")
        return stored

    def _arrays(self, step: int, like: dict[str, dict[str, Any]]) -> dict[tuple[str, str], np.ndarray]:
        folder, stored, arrays = self._path(step), self._progress(step), {}
        for item, wanted in like.items():
            for name, array in checkpoint_items.read_arrays(folder / item, wanted).items():
                if stored["format"] > 1 and storage.checksum(array) != stored["checksums"][item][name]:
                    raise checkpoint_items.damaged(folder, f"the checksum of {name} does not match")
                if array.shape != wanted[name].shape:
                    raise UserError(
                        f"{folder} is of another model: {name} has the shape {array.shape} there, "
                        f"and {wanted[name].shape} here."
                    )
                arrays[item, name] = array.astype(wanted[name].dtype, copy=False)
        return arrays

    def _together(self, step: int, read: Callable[[], T]) -> T:
        """What one host cannot read and another can is not damaged, and none may go on alone."""
        if jax.process_count() == 1:
            return read()
        failure, verdict = None, 0
        try:
            result = read()
        except UserError as error:
            failure, verdict = error, 1 if isinstance(error, DamagedFile) else 2
        verdicts = multihost_utils.process_allgather(np.int32(verdict))
        if not verdicts.any():
            return result
        if failure and (verdict == 2 or (verdicts == 1).all()):
            raise failure
        raise StorageError(
            f"Host {verdicts.argmax()} cannot read the checkpoint {self._path(step)}. Try again."
        ) from failure

    def _save(self, arrays: dict[str, dict[str, Any]], progress: dict[str, Any], wanted: set[int]) -> None:
        sealed = json.loads(storage.sealed(progress | {"checksums": jax.tree.map(storage.checksum, arrays)}))
        for pause in (*_RETRY_SECONDS, None) if storage.in_bucket(self.folder) else (None,):
            try:
                checkpoint_items.write(self._path(progress["step"]), arrays, sealed)
                break
            except Exception as error:  # TensorStore and Orbax report a full disk with many types.
                if pause is None:
                    raise StorageError(
                        f"Cannot write a checkpoint in {self.folder}: {checkpoint_items.brief(error)}. The "
                        "earlier ones are intact. If the disk is full, make room and run the command again."
                    ) from error
                time.sleep(pause)
        try:
            self._prune(progress["step"], wanted | self._skipped)
        except StorageError as error:
            logger.warning("%s Old checkpoints stay until the next save.", error)

    def _prune(self, newest: int, spared: set[int]) -> None:
        """Only what this save has outdated: a later step is the work of a run that got further."""
        for name in storage.entries(self.folder)[0]:
            if not (match := re.fullmatch(r"(\d+)(\.orbax.*)?", name)):
                continue
            if match[2] or (int(name) < newest and int(name) not in spared):
                # The marker goes first, so that a half-removed folder in a bucket is not taken for whole.
                storage.remove(self.folder / name / _COMMITTED)
                with storage.translated("remove", self.folder / name):
                    (self.folder / name).rmtree()


def backbone_only(state: nnx.State) -> dict[str, Any]:
    """A backbone's variables, placed as they are in a training state."""
    return {"params": {"backbone": state}}


def _place(path: tuple[Any, ...]) -> tuple[str, str]:
    names = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value").split(".")
    if names[0] in ("params", "rest") and names[1] == "backbone":
        return "backbone", ".".join(names[2:])
    return "training", ".".join(names)


def _items(state: Any) -> dict[str, dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {}
    for path, array in jax.tree.leaves_with_path(state):
        item, name = _place(path)
        items.setdefault(item, {})[name] = array
    return items
