"""Describes how a backbone was made, which decides whether two backbones are seeds of one recipe."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

from etils import epath

from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.core.run_files import MAY_CHANGE, RunFiles

Facts = dict[str, Any]


@dataclasses.dataclass(eq=False)
class Recipe:
    """How a backbone was made. Backbones whose `facts` all agree are seeds of one recipe."""

    name: str
    facts: Facts
    seed: int | None = None
    run: epath.Path | None = None  # The folder of the run that trained the backbone, if it was found.


def run_recipe(run: RunFiles, protocol: dict[str, Any]) -> Recipe:
    """Returns the recipe of a run. `protocol` is that of its final results, and is empty if it has none."""
    config = run.stored_config()
    facts = _settings(config)
    # The setting may be "auto", which trains in different types on different machines.
    setting = config.get("precision", "auto")
    facts["training precision"] = protocol.get("training_precision") or (
        "float32" if setting == "auto" else setting
    )
    facts |= {f"{name} images": split.get("fingerprint") for name, split in run.data()["splits"].items()}
    if code := settings.flatten(protocol.get("training_code", {})):
        facts["training code"] = "+".join(code.values())
    name = f"{config['name']}:{config['preset']}" if config.get("preset") else config["name"]
    return Recipe(name=name, facts=facts, seed=config["seed"], run=run.folder)


class RecipeFinder:
    """Finds the recipes of the backbones that results name. It reads each run only once."""

    def __init__(self) -> None:
        self._final: Callable[[epath.PathLike], tuple[str | None, Recipe | None]] = functools.cache(_final)

    def find(self, file: epath.Path, backbone: str, weights: str | None) -> Recipe:
        """Returns the recipe of the run that ended with these weights. Any other backbone is its own."""
        for folder in (file.parent, backbone) if weights else ():
            final_weights, recipe = self._final(folder)
            if recipe and final_weights == weights:
                return recipe
        return Recipe(name=backbone, facts={"weights": weights or backbone})


def fill_in_defaults(recipes: set[Recipe]) -> None:
    """Adds the settings that an earlier release did not store, so that its runs are pooled with newer ones.

    Knowing the defaults takes an import of JAX, so nothing is done if all runs store the same settings.
    """
    runs = [recipe for recipe in recipes if recipe.run]
    stored: dict[tuple[object, ...], set[frozenset[str]]] = {}
    for recipe in runs:
        objectives = recipe.facts.get("pretrain.objective.name"), recipe.facts.get("train.objective.name")
        names = frozenset(name for name in recipe.facts if not name.endswith(" images"))
        stored.setdefault(objectives, set()).add(names)
    if all(len(kinds) == 1 for kinds in stored.values()):
        return
    from fsljax.runs import Run

    for recipe in runs:
        with contextlib.suppress(UserError):  # A config that cannot be used still names its settings.
            # The trip through JSON turns tuples into lists, so that they compare equal to stored ones.
            config = json.loads(json.dumps(settings.to_dict(Run(str(recipe.run)).config())))
            recipe.facts = _settings(config) | recipe.facts


def _final(folder: epath.PathLike) -> tuple[str | None, Recipe | None]:
    """Returns the fingerprint of a finished run's weights and its recipe, or None twice for anything else."""
    with contextlib.suppress(UserError):
        if (run := RunFiles(folder)).exists():
            protocol = storage.read_json(next(run.results_files()))["protocol"]
            return protocol["weights_fingerprint"], run_recipe(run, protocol)
    return None, None


def _settings(config: dict[str, Any]) -> Facts:
    return settings.without(settings.flatten(config), [*MAY_CHANGE, "seed", "precision"])
