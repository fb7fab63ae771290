"""Chooses the folder of a run that was given none, so that runs which train differently never share one.

The name is `CONFIG-PRESET-DATA-seedN`, followed by the settings that depart from the recipe. A name cannot
show everything: two data sets may have the same name, and a config file or a plugin may be edited. A run that
finds its name taken by another run therefore appends `_2`, `_3` and so on.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Collection
from typing import Any

from etils import epath

from fsljax.config import Config
from fsljax.core import settings, sharding, storage
from fsljax.pipeline.stages import DataCache
from fsljax.runs.folder import Run, differences, fixed_settings

logger = logging.getLogger(__name__)

PARENT = "runs"
_MAX_SHOWN = 3  # A name spells out at most this many settings.
_MAX_VALUE_LENGTH = 24


def plain_name(config: Config) -> str:
    """Returns the folder's name for a recipe without overrides."""
    data = config.data.path.rstrip("/").rpartition("/")[2].replace(":", "-")
    return f"{config.name}-{config.preset}-{data}-seed{config.seed}"


def folder_name(config: Config, recipe: Config) -> str:
    """Returns the plain name, followed by the settings in which `config` departs from `recipe`.

    A few such settings are spelled out for the reader, and a hash covers them all.
    """
    shipped, asked = _training_settings(recipe), _training_settings(config)
    changed = {name: value for name, value in asked.items() if name not in shipped or shipped[name] != value}
    if not changed:
        return plain_name(config)
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:6]
    # Another objective brings all its settings with it, so it is shown by its name alone.
    objectives = {
        name.removesuffix(".name"): value
        for name, value in changed.items()
        if name.endswith("objective.name")
    }
    shown = objectives | settings.without(changed, objectives)
    words = [
        _word(name, value) for name, value in (shown if len(shown) <= _MAX_SHOWN else objectives).items()
    ]
    return "-".join([plain_name(config), *words, digest])


def default_folder(
    config: Config,
    recipe: Config,
    datasets: DataCache,
    parent: epath.PathLike = PARENT,
    reserved: Collection[epath.Path] = (),
) -> Run:
    """Returns the run under `parent` that `config` would resume, or else a new one.

    `recipe` is the config before its overrides. A new run avoids the `reserved` folders, which other new runs
    are about to take.
    """
    parent, name = storage.locate(parent), folder_name(config, recipe)
    found, mismatches = _search(parent, name, config, datasets)
    if found:
        return found
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    free = next(entry for entry in names if entry not in mismatches and parent / entry not in reserved)
    if name in mismatches:
        logger.warning("%s holds another run (%s), so this one is %s.", parent / name, mismatches[name], free)
    return Run(parent / free)


def folder_to_evaluate(config: Config, recipe: Config, datasets: DataCache) -> Run:
    """Returns the run that `--mode eval` means when it is given no folder.

    Evaluation reads the run's own config, so the command need not repeat everything that trained it.
    """
    parent = storage.locate(PARENT)
    # A precision may be the one that the run trained in, or may be meant for this evaluation alone.
    for trained in config, dataclasses.replace(config, precision=recipe.precision):
        name = folder_name(trained, recipe)
        found, mismatches = _search(parent, name, trained, datasets)
        if found:
            return found
    return Run(parent / next(iter(mismatches), name))


def _search(
    parent: epath.Path, name: str, config: Config, datasets: DataCache
) -> tuple[Run | None, dict[str, str]]:
    """Returns the run of this name that `config` would resume, if any, and how each other one differs."""
    numbered = [
        entry for entry in storage.entries(parent)[0] if re.fullmatch(rf"{re.escape(name)}_\d+", entry)
    ]
    # Earlier releases gave a run the plain name whatever its overrides were.
    candidates = dict.fromkeys([name, *numbered, plain_name(config)])
    mismatches: dict[str, str] = {}
    for entry in sharding.broadcast_from_leader([each for each in candidates if Run(parent / each).exists()]):
        run = Run(parent / entry)
        if not (mismatch := _mismatch(run, config, datasets)):
            return run, mismatches
        mismatches[entry] = mismatch
    return None, mismatches


def _training_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that decide what is trained, except the seed, which the plain name shows."""
    values = settings.without(fixed_settings(config), ["seed"])
    if config.init and "pooling" in config.backbone.adjustments():
        # Initial weights keep their own pooling unless the user sets one, even if that is the recipe's.
        values["pooling"] = values.pop("backbone.pooling")
    return values


def _word(name: str, value: object) -> str:
    """Spells out one setting in characters that any file system and shell accepts."""
    text = re.sub(r"[^A-Za-z0-9.+]+", "_", str(value).rstrip("/").rpartition("/")[2]).strip("_")
    return f"{name.rpartition('.')[2]}-{text[:_MAX_VALUE_LENGTH] or 'none'}"


def _mismatch(run: Run, config: Config, datasets: DataCache) -> str:
    """Describes how a stored run differs from the one that `config` asks for, or returns "" if in nothing."""
    stored = run.config()
    if changes := differences(stored, config):
        return changes
    if stored.init != config.init:
        return f"init is {stored.init!r} there"
    if run.has_other_code():
        return "its plugin has been edited since"
    if changed := run.changed_splits(datasets.open(config, run).describe()):
        return f"it has other {changed[0]} images"
    return ""
