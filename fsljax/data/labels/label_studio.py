"""Reads Label Studio's exports: JSON, which has a record for each task, and JSON-MIN, CSV and TSV.

The last three have a record for each annotation that was not cancelled, and one for each unlabelled task.
"""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fsljax.data.labels.addresses import is_address
from fsljax.data.labels.cell_table import CellTable, cell_text, title_key
from fsljax.data.labels.errors import MissingColumn, NoLabels
from fsljax.data.labels.export import Annotation, Export
from fsljax.data.labels.finder import is_image
from fsljax.data.layout import Layout

_TOOL = "Label Studio"
_SIGNATURE = {"annotationid", "annotator", "leadtime"}  # Each flat record has these, in `title_key`'s form.
_BOOKKEEPING = _SIGNATURE | {"", "id", "createdat", "updatedat", "agreement", "history"}
_REGION_KEYS = {"x", "points", "rle"}  # A value with one of these describes a part of the image.

Record = dict[str, Any]


def from_json(content: Any, path: str, layout: Layout) -> Export | None:
    """Reads parsed JSON or JSON-MIN. Returns None if it is something else."""
    if not (isinstance(content, list) and content and all(isinstance(each, dict) for each in content)):
        return None
    if isinstance(content[0].get("data"), dict) and content[0].keys() & {"annotations", "completions"}:
        return _tasks(content, path, layout)
    if set(map(title_key, content[0])) >= _SIGNATURE:
        places = [f"{path}, entry {number}" for number in range(1, len(content) + 1)]
        return _flat(content, places, path, layout)
    return None


def from_table(table: CellTable, layout: Layout) -> Export | None:
    """Reads a CSV or TSV export. Returns None if the table is something else."""
    if not (table.rows and set(map(title_key, table.titles)) >= _SIGNATURE):
        return None
    records = [dict(zip(table.titles, map(_parsed, cells), strict=False)) for _, cells in table.rows]
    return _flat(records, [table.where(index) for index in range(len(records))], table.path, layout)


def _tasks(tasks: Sequence[Record], path: str, layout: Layout) -> Export:
    """Reads the full form. Predictions and drafts are no labels, and the ground truth overrides the rest."""
    key = _image_key([task["data"] for task in tasks], path, layout)
    annotations: list[Annotation] = []
    whole_image_fields = set()
    for number, task in enumerate(tasks, start=1):
        given = task.get("annotations") or task.get("completions") or []
        done = [each for each in given if not (each.get("was_cancelled") or each.get("skipped"))]
        for annotation in [each for each in done if each.get("ground_truth")] or done or [{}]:
            labels: dict[str, list[str]] = defaultdict(list)
            for result in annotation.get("result") or []:
                if "value" in result:  # A relation between two regions has none.
                    labels[result["from_name"]] += _labels(result["value"])
                    if not _is_minor(result["value"]):
                        whole_image_fields.add(result["from_name"])
            annotations.append(
                Annotation(cell_text(task["data"].get(key)), f"{path}, entry {number}", labels)
            )
    minor = {name for each in annotations for name in each.labels} - whole_image_fields
    return Export(path, _TOOL, annotations, frozenset(minor))


def _flat(records: Sequence[Record], places: Sequence[str], path: str, layout: Layout) -> Export:
    key = _image_key(records, path, layout)
    annotations, minor = [], set()
    for record, where in zip(records, places, strict=True):
        fields = {n: value for n, value in record.items() if n != key and title_key(n) not in _BOOKKEEPING}
        minor |= {name for name, value in fields.items() if _is_minor(value)}
        labels = {name: list(_labels(value)) for name, value in fields.items()}
        annotations.append(Annotation(cell_text(record.get(key)), where, labels))
    return Export(path, _TOOL, annotations, frozenset(minor))


def _image_key(records: Sequence[Record], path: str, layout: Layout) -> str:
    """Returns the key of the images' addresses, whose name each project chooses for itself."""
    if layout.image_column:
        if layout.image_column not in records[0]:
            raise MissingColumn(f"{path} has no {layout.image_column!r}, only {', '.join(records[0])}.")
        return layout.image_column
    counts = Counter(
        key
        for record in records
        for key, value in record.items()
        if isinstance(value, str) and (is_image(value) or is_address(value))
    )
    if not counts:
        raise NoLabels(f"{path} is an export from {_TOOL}, but its tasks name no images.")
    return max(counts, key=lambda key: (counts[key], key == "image"))


def _labels(value: Any) -> Iterator[str]:
    """Yields the labels in a result: choices, paths in a taxonomy, typed text, or the labels of regions."""
    if isinstance(value, list):
        for item in value:
            yield from _labels(item)
    elif isinstance(value, dict):
        for kind, items in value.items():
            if kind == "taxonomy":
                yield from ("/".join(map(cell_text, branch)) for branch in items)
            elif kind in ("choices", "text", "rating") or kind.endswith("labels"):
                yield from _labels(items)
    elif text := cell_text(value):
        yield text


def _is_minor(value: Any) -> bool:
    """Returns whether a result is a comment, a rating or about a region, and so not the image's class."""
    if isinstance(value, list):
        return any(map(_is_minor, value))
    return isinstance(value, dict) and bool(value.keys() & {*_REGION_KEYS, "text", "rating"})


def _parsed(cell: str) -> Any:
    """Returns a cell's value. Anything but a single choice is stored as JSON inside the cell."""
    if cell.startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell
