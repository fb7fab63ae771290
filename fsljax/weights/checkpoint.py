"""Saves and restores the Orbax checkpoints of a training stage.

Each checkpoint is a folder named after its step. The best and the last two are kept.

A checkpoint has three items. `backbone` and `training` are flat dicts of arrays by dotted name, so the
backbone can be restored without the objective that trained it. `progress` is JSON, and holds all checksums.
"""

import contextlib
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
# The pauses before retrying a failed save to a bucket. The client has already retried each request.
_RETRY_SECONDS = (1, 5)
# When one array's write fails, TensorStore's threads go on with the others, and would make their folder again
# if it were removed at once. Orbax gives no way to wait for them.
_SETTLING_SECONDS = 0.5
_READ_OK, _READ_DAMAGED, _READ_FAILED = 0, 1, 2  # What each host tells the others about a read.


@dataclasses.dataclass
class Progress:
    """Records how far a stage has trained. It is stored with each checkpoint."""

    backbone: dict[str, Any]  # The `BackboneConfig`, as a dict.
    made_from: dict[str, Any]  # Fingerprints of the stage's inputs.
    steps: int  # The total number of steps in the stage.
    step: int = 0
    kept_step: int = 0  # The step that serves as the stage's result: the best so far, or else the latest.
    best_accuracy: float | None = None

    @property
    def finished(self) -> bool:
        return self.step == self.steps


class Checkpoints:
    """Manages the checkpoints in one stage's folder.

    Every host must make the same calls, and gets the same answer or the same kind of error. Used as a context
    manager, it waits on exit for any save that is under way.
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
            # Wait without synchronising, because the other hosts may not have reached this point.
            self._saving.exception()

    def steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, newest first.

        Orbax gives a local folder its final name once it is complete. In a bucket it adds a marker file
        instead.
        """
        steps = []
        with sharding.refusing_together():
            if sharding.is_leader():
                steps = [int(name) for name in storage.entries(self.folder)[0] if name.isdecimal()]
                if storage.in_bucket(self.folder):
                    steps = [step for step in steps if storage.exists(self._path(step) / _COMMITTED)]
        return sharding.broadcast_from_leader(sorted(steps, reverse=True))

    def save(self, state: Any, progress: Progress) -> None:
        """Writes a checkpoint and waits until it is complete."""
        self.start_saving(jax.tree.map(np.asarray, state), progress, progress)
        self.wait()

    def start_saving(self, state: Any, progress: Progress, before: Progress) -> None:
        """Waits for the previous save, then starts writing a state of NumPy arrays in the background.

        Older checkpoints are then removed, except the best one and two fallbacks: the checkpoint that
        `before` describes, and the one that was best at that time.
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
        """Waits for the last save to end, and raises if it failed."""
        if self._saving:
            self._saving.exception()
        self.check()

    def progress(self, step: int) -> Progress:
        def read() -> Progress:
            stored = self._progress(step)
            return Progress(**{field.name: stored[field.name] for field in dataclasses.fields(Progress)})

        return self._read_on_all_hosts(step, read)

    def latest(self) -> Progress | None:
        """Returns the progress of the newest checkpoint, or None if there is no checkpoint.

        Unlike `newest`, this never skips a damaged checkpoint. Its callers use a stage's result, and an
        earlier checkpoint would give them a different answer.
        """
        return self.progress(steps[0]) if (steps := self.steps()) else None

    def restore(self, step: int, like: T) -> T:
        """Returns the state at `step`, with the structure of `like`.

        The arrays are replicated on the current devices, however many devices the saving run had.
        """
        loaded = self._read_on_all_hosts(step, lambda: self._arrays(step, _items(like)))
        return sharding.replicate(jax.tree.map_with_path(lambda path, _: loaded[_item_and_name(path)], like))

    def newest(self, read: Callable[[int], T]) -> T | None:
        """Returns `read(step)` for the newest undamaged checkpoint, or None if there is no checkpoint.

        It raises if every checkpoint is damaged, and passes on any error that is not about damage.
        """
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
        """Builds the backbone from the checkpoint at `step`, without the rest of the training state."""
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
        """Reads the arrays that `like` names, checks their checksums and shapes, and casts their dtypes."""
        folder = self._path(step)
        stored = self._progress(step)
        arrays = {}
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

    def _read_on_all_hosts(self, step: int, read: Callable[[], T]) -> T:
        """Calls `read` on every host, and raises on all of them if any fails, so that none goes on alone.

        A checkpoint counts as damaged only if every host finds it damaged.
        """
        if jax.process_count() == 1:
            return read()
        failure, verdict = None, _READ_OK
        try:
            result = read()
        except UserError as error:
            failure = error
            verdict = _READ_DAMAGED if isinstance(error, DamagedFile) else _READ_FAILED
        verdicts = multihost_utils.process_allgather(np.int32(verdict))
        if not verdicts.any():
            return result
        if failure and (verdict == _READ_FAILED or (verdicts == _READ_DAMAGED).all()):
            raise failure
        raise StorageError(
            f"Host {verdicts.argmax()} cannot read the checkpoint {self._path(step)}. Try again."
        ) from failure

    def _save(self, arrays: dict[str, dict[str, Any]], progress: dict[str, Any], wanted: set[int]) -> None:
        with_checksum = json.loads(
            storage.dumps_with_checksum(progress | {"checksums": jax.tree.map(storage.checksum, arrays)})
        )
        pauses = _RETRY_SECONDS if storage.in_bucket(self.folder) else ()
        for pause in (*pauses, None):  # None marks the last attempt.
            try:
                checkpoint_items.write(self._path(progress["step"]), arrays, with_checksum)
                break
            except MemoryError:
                raise
            except Exception as error:  # TensorStore and Orbax report a full disk with many types.
                if pause is None:
                    time.sleep(_SETTLING_SECONDS)
                    with contextlib.suppress(StorageError):  # What was written would keep the disk full.
                        self._prune(newest=0, spared=set())
                    raise StorageError(
                        f"Cannot write a checkpoint in {self.folder}: {checkpoint_items.brief(error)}. The "
                        "earlier ones are intact, and the same command resumes from them."
                    ) from error
                time.sleep(pause)
        try:
            self._prune(progress["step"], wanted | self._skipped)
        except StorageError as error:
            logger.warning("%s Old checkpoints stay until the next save.", error)

    def _prune(self, newest: int, spared: set[int]) -> None:
        """Removes Orbax's temporary folders, and the checkpoints before `newest` that are not in `spared`.

        Later steps stay, because they are the work of a run that got further.
        """
        for name in storage.entries(self.folder)[0]:
            if not (match := re.fullmatch(r"(\d+)(\.orbax.*)?", name)):
                continue
            if match[2] or (int(name) < newest and int(name) not in spared):
                # The marker goes first, so that a half-removed folder in a bucket does not look complete.
                storage.remove(self.folder / name / _COMMITTED)
                with storage.translated("remove", self.folder / name):
                    (self.folder / name).rmtree()


def backbone_only(state: nnx.State) -> dict[str, Any]:
    """Nests a backbone's variables under the keys that they have in a training state."""
    return {"params": {"backbone": state}}


def _item_and_name(path: tuple[Any, ...]) -> tuple[str, str]:
    """Returns the checkpoint item that stores the leaf at `path`, and the leaf's dotted name there."""
    names = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value").split(".")
    if names[0] in ("params", "rest") and names[1] == "backbone":
        return "backbone", ".".join(names[2:])
    return "training", ".".join(names)


def _items(state: Any) -> dict[str, dict[str, Any]]:
    """Flattens a state into a dict of arrays by dotted name for each checkpoint item."""
    items: dict[str, dict[str, Any]] = {}
    for path, array in jax.tree.leaves_with_path(state):
        item, name = _item_and_name(path)
        items.setdefault(item, {})[name] = array
    return items
