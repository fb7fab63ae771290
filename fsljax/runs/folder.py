"""Creates a run's folder, checks it against a config and a data set, and reads what it holds."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from etils import epath

from fsljax import weights
from fsljax.config import Config, ObjectiveConfig
from fsljax.core import settings, sharding, storage
from fsljax.core.errors import DamagedFile, UserError
from fsljax.core.registry import code_fingerprint
from fsljax.core.run_files import MAY_CHANGE, RunFiles, runs_in
from fsljax.features import Features, load_features
from fsljax.models import Backbone
from fsljax.runs import lock

if TYPE_CHECKING:
    from fsljax.weights.checkpoint import Progress

logger = logging.getLogger(__name__)

_OUTPUTS = ("pretrain", "cos", "train", "results.json", "metrics.jsonl", "bank.npz", "cache", "tensorboard")
_OBJECTIVE_CODE, _BACKBONE_CODE = "code", "backbone code"  # Keys of a checkpoint's "made_from".


class Run(RunFiles):
    """The folder of one training run, with its config, checkpoints and results. It need not exist yet."""

    def __init__(self, folder: epath.PathLike):
        super().__init__(folder)
        self.bank_file, self.cache = self.folder / "bank.npz", self.folder / "cache"

    def config(self) -> Config:
        # A stored config names its objectives. They are imported only here, so that `predict` does without.
        import fsljax.training.objectives  # noqa: F401

        return self.config_for_inference()

    def config_for_inference(self) -> Config:
        """Returns the config without importing any objective, so its objectives may be placeholders."""
        if not self.exists():
            if runs := runs_in(self.folder):
                raise UserError(f"{self.folder} is a folder of runs. Name one of them, such as {runs[0]}.")
            raise UserError(
                f"There is no run in {self.folder}, so no checkpoint. Train first, or check the path."
            )
        stored = self.stored_config()
        try:
            return settings.from_dict(Config, stored)
        except DamagedFile:
            raise
        except UserError as error:
            raise UserError(f"Cannot use {self.folder / 'config.json'}: {error}") from error

    def check_config(self, config: Config) -> None:
        """Raises UserError if the folder holds a run of another config, or files that a run would replace."""
        if not self.exists():
            if taken := [name for name in (*_OUTPUTS, "config.json") if storage.exists(self.folder / name)]:
                raise UserError(f"{self.folder} is not a run, yet holds {taken[0]}. Use another --workdir.")
        elif changes := differences(self.config(), config):
            remedy = "Use another --workdir."
            if self.config().precision != config.precision:
                remedy += " To change only the evaluation's precision, add --mode eval."
            raise UserError(f"{self.folder} was made by another config: {changes}. {remedy}")

    def changed_splits(self, data: dict[str, Any]) -> list[str]:
        """Returns the names of the splits in `data` that differ from those that the run was made from."""
        stored = self.data()["splits"] if self.exists() else data["splits"]
        return [name for name, split in data["splits"].items() if stored.get(name) != split]

    def check_data(self, data: dict[str, Any]) -> None:
        """Raises UserError if a split in `data` differs from the one that the run was made from."""
        if changed := self.changed_splits(data):
            raise UserError(
                f"The {changed[0]} images in {data['path']} are not those that {self.folder} was made from. "
                "Use another --workdir, or `fsljax evaluate` to try its backbone on other data."
            )

    @contextlib.contextmanager
    def claimed(self, config: Config, data: dict[str, Any]) -> Iterator[None]:
        """Locks the folder, then creates the run or checks that it has this config and this data."""
        with contextlib.ExitStack() as stack:
            with sharding.refusing_together():
                if sharding.is_leader():
                    self._claim(stack, config, data)
            if not self.exists():
                raise UserError(f"This host cannot see {self.folder}. Give a --workdir that all hosts share.")
            self.check_data(data)  # Every host checks, since each has read its own copy of the data.
            yield

    def _claim(self, stack: contextlib.ExitStack, config: Config, data: dict[str, Any]) -> None:
        stack.enter_context(lock.exclusive(self.folder))
        self.check_config(config)
        self.check_data(data)
        if not self.exists():
            storage.write_json(self.folder / "data.json", data)
            storage.write_json(self.folder / "config.json", settings.to_dict(config))

    def backbone(self, stage: str | None = None) -> tuple[Backbone, "Progress"]:
        """Loads the backbone and the progress of `stage`, or of the last stage that has a checkpoint.

        The weights are those of the stage's best checkpoint on validation, or else of its latest.
        """
        from fsljax.weights.checkpoint import Checkpoints  # Orbax is slow to import.

        for name in [stage] if stage else ["train", "pretrain"]:
            checkpoints = Checkpoints(self.folder / name)
            if progress := checkpoints.latest():
                stands_in = name == "pretrain" and not stage and self.config_for_inference().train.enabled
                if stands_in or not progress.finished:
                    logger.warning(
                        "%s is unfinished: using step %d of %s.", self.folder, progress.kept_step, name
                    )
                return checkpoints.load_backbone(progress.kept_step), progress
        raise UserError(
            f"{self.folder} has no checkpoint yet. Train it first: fsljax run --workdir {self.folder}"
        )

    def training_precision(self) -> str | None:
        """Returns the type that the last stage trained in, if its checkpoints say."""
        from fsljax.weights.checkpoint import Checkpoints

        latest = Checkpoints(self.folder / "train").latest() or Checkpoints(self.folder / "pretrain").latest()
        return latest.made_from.get("precision") if latest else None

    def code(self) -> dict[str, dict[str, str]]:
        """Returns the fingerprints of the user's code that each stage was trained with, as `own_code` does.

        A stage is left out if it has no checkpoint, or used only built-in parts.
        """
        from fsljax.weights.checkpoint import Checkpoints

        code = {}
        for name in self.config().stages():
            checkpoints = Checkpoints(self.folder / name)
            progress = checkpoints.newest(checkpoints.progress)
            recorded = progress.made_from if progress else {}
            if own := {key: recorded[key] for key in (_OBJECTIVE_CODE, _BACKBONE_CODE) if recorded.get(key)}:
                code[name] = own
        return code

    def has_other_code(self) -> bool:
        """Returns whether a stage was trained with a user's objective or backbone that has since changed."""
        config = self.config()
        backbone = Backbone.kinds.get(config.backbone.name)
        for name, recorded in self.code().items():
            if not recorded.items() <= own_code(config.stages()[name].objective, backbone).items():
                return True
        return False

    def bank(self, backbone: Backbone) -> Features | None:
        """Returns the stored features of the base images, if this backbone made them at its input size."""
        if not storage.exists(self.bank_file):
            return None
        bank = load_features(self.bank_file)
        same = weights.same_fingerprint(bank.origin["weights"], weights.fingerprint(backbone))
        return bank if same and bank.origin["image_size"] == backbone.config.image_size else None

    def results_file(self, made_from: dict[str, Any]) -> epath.Path:
        """Returns the results file that records this "made_from"."""
        files = self.results_files()
        # The first name is reserved for the original settings, so it alone may be missing.
        for file in itertools.chain([next(files)], itertools.takewhile(storage.exists, files)):
            if storage.exists(file) and storage.read_json(file).get("made_from") == made_from:
                return file
        raise UserError(f"The results in {self.folder} have been removed. Run the same command again.")


def own_code(objective: ObjectiveConfig, backbone: object) -> dict[str, str]:
    """Returns the fingerprints of a stage's code, as checkpoints record them. Built-in parts have none."""
    code = {_OBJECTIVE_CODE: code_fingerprint(objective)}
    if backbone and (fingerprint := code_fingerprint(backbone)):
        code[_BACKBONE_CODE] = fingerprint
    return code


def fixed_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that decide what a run trains, by dotted name: all but those in `MAY_CHANGE`."""
    return settings.without(settings.flatten(settings.to_dict(config)), MAY_CHANGE)


def differences(stored: Config, asked: Config) -> str:
    """Describes the settings in which two configs differ, or returns "" if `asked` may resume `stored`."""
    if stored.init and asked.init:
        # Initial weights may move, because checkpoints record their fingerprint. They determine the rest of
        # the backbone's settings.
        backbone = dataclasses.replace(stored.backbone, **asked.backbone.adjustments())
        asked = dataclasses.replace(asked, backbone=backbone, init=stored.init)
    old, new = fixed_settings(stored), fixed_settings(asked)
    names = [name for name in old | new if old.get(name) != new.get(name)]
    changes = [f"{name} is {old.get(name)!r} there and {new.get(name)!r} here" for name in names[:3]]
    if len(names) > 3:
        changes.append(f"and {len(names) - 3} more")
    return "; ".join(changes)
