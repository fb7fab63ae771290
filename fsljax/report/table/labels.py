"""Gives short, distinct names to the backbones and the methods in a table."""

import collections
import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.report.table.recipes import Facts, Recipe


class Label(NamedTuple):
    """The name of a backbone or a method, with the settings that tell it from others of that name."""

    name: str
    detail: str = ""
    unshown: tuple[str, ...] = ()  # Further settings in which those of this name differ.
    chosen: str = ""  # The name that the user gave it.

    @property
    def full(self) -> str:
        return self.chosen or (f"{self.name} ({self.detail})" if self.detail else self.name)

    def renamed(self, chosen: Mapping[str, str]) -> "Label":
        """Returns this label with the name that `chosen_names` found for it, if any."""
        return self._replace(chosen=chosen.get(self.full, ""))


def labels(things: Sequence[tuple[str, Facts]]) -> list[Label]:
    """Returns a distinct label for each name and its facts."""
    namesakes: dict[str, list[int]] = {}
    for index, (name, _) in enumerate(things):
        namesakes.setdefault(name, []).append(index)
    found = {}
    for name, indices in namesakes.items():
        facts = [things[index][1] for index in indices]
        shown, unshown = _differing(facts)
        details = [", ".join(_spell(key, own[key], shown) for key in shown if key in own) for own in facts]
        counts = collections.Counter(details)
        for number, (index, detail) in enumerate(zip(indices, details, strict=True), start=1):
            distinct = detail if counts[detail] == 1 else f"{detail} no. {number}".strip()
            found[index] = Label(name=name, detail=distinct, unshown=tuple(unshown))
    return [found[index] for index in range(len(things))]


def recipe_labels(recipes: Sequence[Recipe]) -> list[Label]:
    """Labels distinct recipes. Absolute paths lose their folders, unless two names would then be equal."""
    names = [recipe.name for recipe in recipes]
    short = [(os.path.basename(name) or name) if os.path.isabs(name) else name for name in names]
    names = short if len(set(short)) == len(set(names)) else names
    return labels([(name, recipe.facts) for name, recipe in zip(names, recipes, strict=True)])


def shortest_names(backbones: Sequence[Label]) -> list[str]:
    """Returns the backbones' names in a table or a legend. The runs of a sweep show only what was swept."""
    one_recipe = len({label.name for label in backbones}) == 1 and all(label.detail for label in backbones)
    return [label.chosen or label.detail if one_recipe else label.full for label in backbones]


def chosen_names(
    flags: Sequence[str], named: Sequence[Label], places: Mapping[epath.Path | None, Label]
) -> dict[str, str]:
    """Parses the values of `--name OLD=NEW`, and returns the new names by the labels' full names.

    OLD is a label, or one of the `places`: a run's folder or a results file. Both sides may contain `=`, so
    OLD is the longest start of the value that names something.
    """

    def find(old: str) -> list[Label]:
        found = [label for label in named if old == label.full] or [x for x in named if old == x.detail]
        place = None if found else storage.locate(old)
        return [places[place]] if place and place in places else found

    chosen: dict[str, str] = {}
    for flag in flags:
        splits = [(flag[:at].strip(), flag[at + 1 :].strip()) for at, sign in enumerate(flag) if sign == "="]
        fitting = [(found, new) for old, new in splits if old and new and (found := find(old))]
        if not fitting:
            raise UserError(
                f"--name {flag!r} renames nothing. Write --name OLD=NEW, where OLD is a run's folder or one "
                f"of these: {abbreviate(list(dict.fromkeys(label.full for label in named)), 12)}."
            )
        found, new = fitting[-1]
        chosen |= {label.full: new for label in found}
    return chosen


def _differing(facts: Sequence[Facts]) -> tuple[list[str], list[str]]:
    """Returns the keys that are needed to tell all the facts apart, and the other keys that differ.

    The choice of a part, such as the objective, is tried first, because the part's own settings follow from
    it. A key that only some of the facts have does not differ for that reason.
    """
    keys = sorted(dict.fromkeys(key for own in facts for key in own), key=lambda key: not _names_a_part(key))
    shown, unshown = [], []
    signatures: list[tuple[str, ...]] = [()] * len(facts)
    for key in keys if len(facts) > 1 else ():
        values = [json.dumps(own[key]) if key in own else "" for own in facts]
        refined = [(*signature, value) for signature, value in zip(signatures, values, strict=True)]
        if len(set(refined)) > len(set(signatures)):
            shown.append(key)
            signatures = refined
        elif all(values) and len(set(values)) > 1:
            unshown.append(key)
    return shown, unshown


def _names_a_part(key: str) -> bool:
    return key.endswith(".name")


def _spell(key: str, value: object, shown: Sequence[str]) -> str:
    """Writes a setting as briefly as the other settings that are shown allow."""

    def last(dotted: str) -> str:
        return dotted.removesuffix(".name").rpartition(".")[2]

    items = value if isinstance(value, list) else [value]
    text = ",".join(f"{item:.5g}" if isinstance(item, float) else str(item) for item in items)
    if value in ("", None, [], "none"):
        text = "none"
    # The second stage is the usual one, so only the first is named.
    if key.startswith("pretrain."):
        return f"pretrain.{last(key)}={text}" if last(key) != "objective" else f"pretrain={text}"
    if sum(last(other) == last(key) for other in shown if not other.startswith("pretrain.")) > 1:
        return f"{key.removesuffix('.name')}={text}"
    return text if _names_a_part(key) and text != "none" else f"{last(key)}={text}"
