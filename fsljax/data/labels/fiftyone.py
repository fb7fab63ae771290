"""Reads FiftyOne's exports: a classification's `labels.json`, a whole data set's `samples.json`, and CSV."""

from collections.abc import Sequence
from typing import Any

from fsljax.core.errors import UserError
from fsljax.data.labels.cell_table import CellTable, cell_text
from fsljax.data.labels.export import Annotation, Export
from fsljax.data.labels.finder import Finder
from fsljax.data.naming import split_in

_TOOL = "FiftyOne"
_LISTS = ("classifications", "detections")  # The keys under which a field keeps several labels.


def from_json(content: Any, path: str, finder: Finder) -> Export | None:
    """Reads a parsed `labels.json` or `samples.json`. Returns None if it is something else."""
    if not isinstance(content, dict):
        return None
    if "classes" in content and isinstance(content.get("labels"), dict):
        return _labels_file(content["labels"], content["classes"], path, finder)
    samples = content.get("samples")
    if isinstance(samples, list) and samples and isinstance(samples[0], dict):
        return _samples_file(samples, path) if {"filepath", "tags"} <= samples[0].keys() else None
    return None


def from_table(table: CellTable) -> Export | None:
    """Reads a CSV export, whose titles are like `ground_truth.label`. Returns None for any other table."""
    fields = {title: place for place, title in enumerate(table.titles) if title.endswith(".label")}
    if not (fields and table.rows and "filepath" in table.titles):
        return None

    def labels(title: str, cell: str) -> list[str]:
        items = cell.split(",") if title.split(".")[-2] in _LISTS else [cell]
        return list(filter(None, items))

    columns = {title: table.column(place) for title, place in fields.items()}
    annotations = [
        Annotation(
            image, table.where(index), {name: labels(name, cells[index]) for name, cells in columns.items()}
        )
        for index, image in enumerate(table.column(table.titles.index("filepath")))
    ]
    return Export(table.path, _TOOL, annotations, frozenset(t for t in fields if ".detections." in t))


def _labels_file(targets: dict[str, Any], classes: Sequence[str] | None, path: str, finder: Finder) -> Export:
    """Reads `labels.json`, whose keys are paths under `data/` without their suffix."""

    def name(target: Any, where: str) -> str:
        label = target.get("label") if isinstance(target, dict) else target
        if classes and isinstance(label, str) and label.strip().isdecimal() and label not in classes:
            label = int(label)
        if not classes or not isinstance(label, int | float):
            return cell_text(label)
        if label not in range(len(classes)):
            raise UserError(f"{where}: there is no class number {label} among the {len(classes)} classes.")
        return cell_text(classes[int(label)])

    annotations = []
    for number, (image, target) in enumerate(targets.items(), start=1):
        where = f"{path}, entry {number}"
        names = [name(each, where) for each in (target if isinstance(target, list) else [target])]
        inside = f"data/{image.strip()}"
        file = inside if finder.has_image(inside) and not image.startswith("/") else image.strip()
        annotations.append(Annotation(file, where, {"label": list(filter(None, names))}))
    return Export(path, _TOOL, annotations)


def _samples_file(samples: Sequence[dict[str, Any]], path: str) -> Export:
    """Reads `samples.json`. Detections, tags and plain text are used if there is no classification."""
    annotations, minor = [], {"tags"}
    for number, sample in enumerate(samples, start=1):
        labels = {"tags": [tag for tag in sample.get("tags") or [] if not split_in(tag)]}
        for name, value in sample.items():
            if isinstance(value, dict):
                items = next((value[key] for key in _LISTS if key in value), [value])
                labels[name] = [label for item in items if (label := cell_text(item.get("label")))]
                if "detections" in value:
                    minor.add(name)
            elif value and isinstance(value, str) and name not in ("filepath", "id") and name[:1] != "_":
                labels[name] = [cell_text(value)]
                minor.add(name)
        annotations.append(Annotation(cell_text(sample["filepath"]), f"{path}, entry {number}", labels))
    return Export(path, _TOOL, annotations, frozenset(minor))
