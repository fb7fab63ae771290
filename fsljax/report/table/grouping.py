"""Groups entries into tables and lines. Entries are pooled only if they differ in nothing but seeds."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence

from fsljax.core import settings
from fsljax.core.user_code import is_ours
from fsljax.report.table.cells import Cell, Difference
from fsljax.report.table.entries import ResultEntry, ResultRow
from fsljax.report.table.labels import Label, chosen_names, labels, recipe_labels
from fsljax.report.table.published import PublishedRow, recorded_figures
from fsljax.report.table.recipes import Facts, fill_in_defaults
from fsljax.report.table.wording import describe_episodes


@dataclasses.dataclass(frozen=True)
class Line:
    """The results of one backbone recipe with one method."""

    backbone: Label
    method: Label
    cells: dict[int | None, Cell]  # By shot.

    @classmethod
    def of(cls, backbone: Label, method: Label, entries: Iterable[ResultEntry]) -> "Line":
        cells = {own[0].row["shot"]: Cell(own) for own in grouped(entries, lambda entry: entry.row["shot"])}
        return cls(backbone=backbone, method=method, cells=cells)

    @property
    def entries(self) -> list[ResultEntry]:
        return [entry for cell in self.cells.values() for entry in cell.entries]

    @property
    def rows(self) -> list[ResultRow]:
        return [entry.row for entry in self.entries]


@dataclasses.dataclass(frozen=True)
class ResultGroup:
    """The results on one set of images under one kind of episode, and the published figures beside them."""

    fingerprint: str
    lines: list[Line]
    published: Sequence[PublishedRow] = ()

    @property
    def rows(self) -> list[ResultRow]:
        return [row for line in self.lines for row in line.rows]

    @property
    def data(self) -> str:
        return str(self.lines[0].rows[0].get("data"))

    @property
    def shots(self) -> list[int | None]:
        return sorted({shot for line in self.lines for shot in line.cells}, key=lambda shot: shot or 0)

    def difference(self, line: Line, shot: int | None) -> Difference | None:
        """Returns `line` minus the first line at this shot, or None if there is nothing to compare."""
        first = self.lines[0]
        both = line is not first and shot in line.cells and shot in first.cells
        return line.cells[shot].minus(first.cells[shot]) if both else None


def tabulate(entries: Sequence[ResultEntry], names: Sequence[str] = ()) -> list[ResultGroup]:
    """Returns a group for each set of images and kind of episode. `names` has the values of `--name`."""

    def setting(entry: ResultEntry) -> Facts:
        kind = describe_episodes(entry.row), entry.row.get("disjoint", False), entry.row["split"]
        return {"data": entry.protocol["data_fingerprint"], "kind": kind}

    fill_in_defaults({entry.recipe for entry in entries})
    # Backbones are named over all groups together, so that each has the same name in every table.
    recipes = grouped(entries, lambda entry: entry.recipe.facts)
    named = recipe_labels([own[0].recipe for own in recipes])
    backbones = {entry: label for label, own in zip(named, recipes, strict=True) for entry in own}
    groups = [
        ResultGroup(
            fingerprint=own[0].protocol["data_fingerprint"],
            lines=_lines(own, backbones),
            published=recorded_figures(entry.row for entry in own),
        )
        for own in grouped(entries, setting)
    ]
    return _renamed(groups, names)


def grouped(
    entries: Iterable[ResultEntry], facts: Callable[[ResultEntry], object]
) -> list[list[ResultEntry]]:
    """Groups the entries that have equal `facts`, in order of first appearance."""
    groups: dict[str, list[ResultEntry]] = {}
    for entry in entries:
        groups.setdefault(json.dumps(facts(entry), sort_keys=True), []).append(entry)
    return list(groups.values())


def _lines(entries: Sequence[ResultEntry], backbones: dict[ResultEntry, Label]) -> list[Line]:
    lines = []
    for of_recipe in grouped(entries, backbones.get):
        methods = [method for alike in grouped(of_recipe, _method_facts) for method in _by_inputs(alike)]
        named = labels([(own[0].row["method"], facts) for facts, own in methods])
        for label, (_, own) in zip(named, methods, strict=True):
            lines.append(Line.of(backbones[own[0]], label, own))
    return lines


def _method_facts(entry: ResultEntry) -> Facts:
    """Returns the settings of an entry's method that must agree for two entries to share a line."""
    row, tuned = entry.row, "validation_trials" in entry.row
    facts = {"method": row["method"], "size": entry.protocol.get("input_resolution")}
    facts["precision"] = row.get("precision") or "float32"  # Files that do not say were made in float32.
    # Release 0.2 cropped the images of the same weights in another way, and did not record this.
    facts["crop_rounding"] = entry.protocol.get("crop_rounding", "none")
    # Two things are left out: the number of disjoint episodes, which depends on the shot, and the settings
    # that tuning chose, which also depend on the seed.
    facts |= {"episodes": None if row.get("disjoint") else row["episodes"], "repeats": row.get("repeats", 1)}
    facts |= settings.flatten({"views": row["params"]["views"]} if tuned else row["params"])
    return facts | {"transductive": row["transductive"]}


def _by_inputs(alike: list[ResultEntry]) -> list[tuple[Facts, list[ResultEntry]]]:
    """Splits the entries of one method by the bank and the user's code, where the method uses those.

    Returns each part with all of its facts.
    """
    row = alike[0].row
    banks = {entry.protocol.get("base_fingerprint") for entry in alike}
    # Looking up a method's parts imports JAX, so it is left for when the files do not settle the matter. A
    # method that once ran without a bank needs none, but tuning uses a bank whenever there is one.
    by_bank = len(banks) > 1 and ("validation_trials" in row or (None not in banks and _needs_bank(row)))
    by_code = len({entry.code for entry in alike}) > 1 and not all(map(is_ours, _parts(row).values()))

    def facts(entry: ResultEntry) -> Facts:
        bank = entry.protocol.get("base_fingerprint") if by_bank else None
        return _method_facts(entry) | {"bank": bank, "code": entry.code if by_code else None}

    return [(facts(own[0]), own) for own in grouped(alike, facts)]


def _parts(row: ResultRow) -> dict[str, type | None]:
    """Returns the class of each part of a row's method, by role, or None where its plugin is not loaded."""
    from fsljax.features.method import ROLES

    return {role: base.kinds.get(row["params"][role]["name"]) for role, base in ROLES.items()}


def _needs_bank(row: ResultRow) -> bool:
    """Returns whether a row's method needs a bank. It is assumed to if one of its parts is unknown."""
    needs = (getattr(_parts(row)[role], "needs", None) for role in ("transform", "classifier"))
    return any(getattr(own, "bank", True) for own in needs)


def _renamed(groups: list[ResultGroup], flags: Sequence[str]) -> list[ResultGroup]:
    """Gives backbones and methods the names that the user chose."""
    lines = [line for group in groups for line in group.lines]
    places = {
        place: line.backbone for line in lines for e in line.entries for place in (e.file, e.recipe.run)
    }
    named = [line.backbone for line in lines] + [line.method for line in lines]
    chosen = chosen_names(flags, named, places)

    def renamed(line: Line) -> Line:
        backbone, method = (label.renamed(chosen) for label in (line.backbone, line.method))
        return dataclasses.replace(line, backbone=backbone, method=method)

    return [dataclasses.replace(group, lines=list(map(renamed, group.lines))) for group in groups]
