"""Groups entries into tables and lines. Entries are pooled only if they differ in nothing but seeds."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fsljax.core import settings
from fsljax.core.user_code import is_ours
from fsljax.evaluation import results
from fsljax.features.method import ROLES
from fsljax.report.table.cells import Cell, Difference
from fsljax.report.table.entries import ResultEntry

Facts = dict[str, Any]
_MAX_DIFFERENCES = 3  # The most differing settings that a label spells out.


@dataclasses.dataclass(frozen=True)
class Line:
    """The results of one backbone recipe with one method."""

    backbone: str
    method: str
    cells: dict[int | None, Cell]  # By shot.

    @property
    def rows(self) -> list[results.ResultRow]:
        return [entry.row for cell in self.cells.values() for entry in cell.entries]


@dataclasses.dataclass(frozen=True)
class ResultGroup:
    """The results on one set of images, under one kind of episode."""

    fingerprint: str
    lines: list[Line]

    @property
    def rows(self) -> list[results.ResultRow]:
        return [row for line in self.lines for row in line.rows]

    @property
    def shots(self) -> list[int | None]:
        return sorted({shot for line in self.lines for shot in line.cells}, key=lambda shot: shot or 0)

    def difference(self, line: Line, shot: int | None) -> Difference | None:
        """Returns `line` minus the first line at this shot, or None if there is nothing to compare."""
        first = self.lines[0]
        both = line is not first and shot in line.cells and shot in first.cells
        return line.cells[shot].minus(first.cells[shot]) if both else None


def tabulate(entries: Sequence[ResultEntry]) -> list[ResultGroup]:
    """Returns a table for each set of images and kind of episode among the entries."""

    def setting(entry: ResultEntry) -> Facts:
        kind = results.describe_episodes(entry.row), entry.row.get("disjoint", False), entry.row["split"]
        return {"data": entry.protocol["data_fingerprint"], "kind": kind}

    return [
        ResultGroup(own[0].protocol["data_fingerprint"], _lines(own)) for own in _groups(entries, setting)
    ]


def _lines(entries: Sequence[ResultEntry]) -> list[Line]:
    lines = []
    recipes = _groups(entries, lambda entry: entry.recipe.facts)
    backbones = _labels([(own[0].recipe.name, own[0].recipe.facts) for own in recipes])
    for backbone, of_recipe in zip(backbones, recipes, strict=True):
        methods = _groups(of_recipe, _method_facts)
        labels = _labels([(own[0].row["method"], _method_facts(own[0])) for own in methods])
        for label, of_method in zip(labels, methods, strict=True):
            line = Line(backbone, label, {})
            lines.append(line)
            for entry in of_method:
                line.cells.setdefault(entry.row["shot"], Cell()).add(entry)
    return lines


def _method_facts(entry: ResultEntry) -> Facts:
    """Returns everything about an entry's method that must agree for two entries to share a line."""
    row, tuned = entry.row, "validation_trials" in entry.row
    facts = {"method": row["method"], "size": entry.protocol.get("input_resolution")}
    facts["precision"] = row.get("precision") or "float32"  # Files that do not say were made in float32.
    # Two things are left out: the number of disjoint episodes, which depends on the shot, and the settings
    # that tuning chose, which also depend on the seed.
    facts |= {"episodes": None if row.get("disjoint") else row["episodes"], "repeats": row.get("repeats", 1)}
    facts |= settings.flatten({"views": row["params"]["views"]} if tuned else row["params"])
    parts: list[Any] = [
        ROLES[role].kinds.get(row["params"][role]["name"]) for role in ("transform", "classifier")
    ]
    if tuned or any(part is None or getattr(part.needs, "bank", True) for part in parts):
        facts["bank"] = entry.protocol.get("base_fingerprint")
    if not all(part and is_ours(part) for part in parts):
        facts["code"] = entry.code
    return facts | {"transductive": row["transductive"]}


def _groups(entries: Iterable[ResultEntry], facts: Callable[[ResultEntry], Facts]) -> list[list[ResultEntry]]:
    """Groups the entries that have equal `facts`, in order of first appearance."""
    groups: dict[str, list[ResultEntry]] = {}
    for entry in entries:
        groups.setdefault(json.dumps(facts(entry), sort_keys=True), []).append(entry)
    return list(groups.values())


def _labels(things: Sequence[tuple[str, Facts]]) -> list[str]:
    """Returns a unique label for each name and its facts. Equal names get the facts that tell them apart."""
    labels: list[str] = []
    for name, facts in things:
        namesakes = [other for other_name, other in things if other_name == name]
        differing = [f"{k}={v}" for k, v in facts.items() if any(other.get(k) != v for other in namesakes)]
        shown = differing[:_MAX_DIFFERENCES]
        if len(differing) > _MAX_DIFFERENCES:
            shown.append(f"{len(differing) - _MAX_DIFFERENCES} more")
        label = f"{name} ({', '.join(shown)})" if shown else name
        labels.append(f"{label} no. {len(labels) + 1}" if label in labels else label)
    return labels
