"""A run's folder: what it was made from, and the backbone that it holds."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath
from flax import nnx

import fsljax.training.objectives  # noqa: F401  (A stored config names its objectives.)
from fsljax import lock, settings, sharding, storage, weights
from fsljax.checkpoint import Checkpoints, Progress, backbone_only
from fsljax.config import Config
from fsljax.errors import UserError
from fsljax.features import Features, load_features
from fsljax.models import Backbone, build_backbone
from fsljax.weights.export import read_training_splits

logger = logging.getLogger(__name__)

_OUTPUTS = ("pretrain", "cos", "train", "results.json", "metrics.jsonl", "bank.npz", "cache", "tensorboard")
# These may differ when a run is resumed. The data is recognised by its fingerprint, not by its path.
_FREE = ("eval.", "runtime.", "data.path", "init")


class Run:
    def __init__(self, folder: epath.PathLike):
        self.folder = storage.locate(folder)
        self.bank_file, self.cache = self.folder / "bank.npz", self.folder / "cache"

    def exists(self) -> bool:
        """A Hugging Face model's folder has a config.json too, but no data.json."""
        return (self.folder / "config.json").exists() and (self.folder / "data.json").exists()

    def config(self) -> Config:
        if not self.exists():
            raise UserError(
                f"There is no run in {self.folder}, so no checkpoint. Train first, or check the path."
            )
        stored = storage.read_json(self.folder / "config.json")
        return settings.from_dict(Config, {name: value for name, value in stored.items() if name != "format"})

    def data(self) -> dict[str, Any]:
        """Each split's classes and fingerprint."""
        return storage.read_json(self.folder / "data.json")

    def check_config(self, config: Config) -> None:
        if not self.exists():
            if taken := [name for name in _OUTPUTS if (self.folder / name).exists()]:
                raise UserError(f"{self.folder} is not a run, yet holds {taken[0]}. Use another --workdir.")
            if (self.folder / "config.json").exists():
                raise UserError(f"{self.folder} is not a run, yet holds config.json. Use another --workdir.")
        elif changes := differences(self.config(), config):
            raise UserError(f"{self.folder} was made by another config: {changes}. Use another --workdir.")

    def check_data(self, data: dict[str, Any]) -> None:
        stored = self.data()["splits"] if self.exists() else data["splits"]
        if changed := [name for name, split in data["splits"].items() if stored.get(name) != split]:
            raise UserError(
                f"The {changed[0]} images in {data['path']} are not those that {self.folder} was made from. "
                "Use another --workdir, or `fsljax evaluate` to try its backbone on other data."
            )

    @contextlib.contextmanager
    def claimed(self, config: Config, data: dict[str, Any]) -> Iterator[None]:
        """Creates the run, or checks that it is this one, and keeps other processes out."""
        with contextlib.ExitStack() as stack:
            with sharding.refusing_together():
                if sharding.is_leader():
                    self._claim(stack, config, data)
            if not self.exists():
                raise UserError(f"This host cannot see {self.folder}. Give a --workdir that all hosts share.")
            self.check_data(data)  # Each host has read its own copy.
            yield

    def _claim(self, stack: contextlib.ExitStack, config: Config, data: dict[str, Any]) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.exclusive(self.folder))
        except OSError as error:
            raise UserError(f"Cannot write in {self.folder}: {error.strerror or error}.") from error
        self.check_config(config)
        self.check_data(data)
        if not self.exists():
            storage.write_json(self.folder / "data.json", data)
            storage.write_json(self.folder / "config.json", settings.to_dict(config))

    def backbone(self, stage: str | None = None) -> tuple[Backbone, Progress]:
        """The kept checkpoint of `stage`, or of the last stage that has one."""
        for name in [stage] if stage else ["train", "pretrain"]:
            checkpoints = Checkpoints(self.folder / name)
            if progress := checkpoints.newest(checkpoints.progress):
                if not progress.finished or (
                    name == "pretrain" and not stage and self.config().train.enabled
                ):
                    logger.warning(
                        "%s is unfinished: using step %d of %s.", self.folder, progress.kept_step, name
                    )
                return checkpoints.load_backbone(progress.kept_step), progress
        raise UserError(
            f"{self.folder} has no checkpoint yet. Train it first: fsljax run --workdir {self.folder}"
        )

    def bank(self, backbone: Backbone) -> Features | None:
        """The stored features of the base images, if these weights made them at this size."""
        if not self.bank_file.exists():
            return None
        bank = load_features(self.bank_file)
        made_by = bank.origin["weights"], bank.origin["image_size"]
        return bank if made_by == (weights.fingerprint(backbone), backbone.config.image_size) else None

    def results_files(self) -> Iterator[epath.Path]:
        """Every name that results can have, in the order in which they are given out."""
        yield self.folder / "results.json"
        yield from (self.folder / f"results-{number}.json" for number in itertools.count(2))


def differences(stored: Config, asked: Config) -> str:
    old, new = (settings.flatten(settings.to_dict(config)) for config in (stored, asked))
    names = [name for name in old | new if old.get(name) != new.get(name) and not name.startswith(_FREE)]
    changes = [f"{name} is {old.get(name)!r} there and {new.get(name)!r} here" for name in names[:3]]
    return "; ".join(changes) + f"; and {len(names) - 3} more" * (len(names) > 3)


def load_backbone(source: epath.PathLike, image_size: int | None = None) -> Backbone:
    """From a run's folder or one of its stages, a weights file, or a Hugging Face name."""
    path = storage.locate(source)
    if Run(path).exists():
        config = Run(path).config()
        # A run that only evaluates has no checkpoint. Imported weights have one, and no data.
        idle = config.data.path and not config.stages()
        backbone = first_backbone(config) if idle else Run(path).backbone()[0]
    elif Run(path.parent).exists() and path.name in ("pretrain", "train"):
        backbone, _ = Run(path.parent).backbone(path.name)
    else:
        return weights.load_weights(source, image_size=image_size)
    return resized(backbone, image_size)


def first_backbone(config: Config) -> Backbone:
    """What a run starts from."""
    if config.init:
        return load_backbone(config.init, config.backbone.image_size)
    return build_backbone(config.backbone, config.seed)


def training_splits(source: epath.PathLike) -> dict[str, Any]:
    """What the weights that `load_backbone` would read were trained on, where that is recorded."""
    path = storage.locate(source)
    runs = [Run(path), Run(path.parent)] if path.name in ("pretrain", "train") else [Run(path)]
    return next((lineage(run.data()) for run in runs if run.exists()), None) or read_training_splits(source)


def lineage(record: dict[str, Any]) -> dict[str, Any]:
    """A run's splits and, as `earlier`, every class that its first weights had been trained on."""
    inherited = record.get("inherited", {})
    if not record["splits"]:
        return inherited
    trained = [inherited[name] for name in ("train", "earlier") if name in inherited]
    earlier = {key: [item for split in trained for item in split[key]] for key in ("classes", "marks")}
    return record["splits"] | {"earlier": earlier}


def resized(backbone: Backbone, image_size: int | None) -> Backbone:
    if image_size and image_size < backbone.min_size:
        raise UserError(
            f"This backbone needs an image size of at least {backbone.min_size}, not {image_size}."
        )
    backbone.config = dataclasses.replace(
        backbone.config, image_size=image_size or backbone.config.image_size
    )
    return backbone


def import_weights(source: str, workdir: epath.PathLike, dataset: str = "mini") -> None:
    """Makes a run whose one checkpoint holds these weights."""
    backbone, run = weights.load_weights(source, dataset=dataset), Run(workdir)
    if run.folder.exists() and (not run.folder.is_dir() or any(run.folder.iterdir())):
        raise UserError(f"{run.folder} is not empty. Import into a new folder.")
    config = Config(name="imported", backbone=backbone.config, init=source)
    config.data.path = ""
    with run.claimed(config, {"path": "", "splits": {}, "inherited": read_training_splits(source)}):
        progress = Progress(
            dataclasses.asdict(backbone.config), {"weights": weights.fingerprint(backbone)}, 0
        )
        Checkpoints(run.folder / "train").save(
            backbone_only(sharding.replicate(nnx.state(backbone))), progress
        )
