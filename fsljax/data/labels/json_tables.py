"""Converts the known JSON forms of an image list into tables."""

import json
import re
from collections.abc import Sequence
from typing import Any

from etils import epath

from fsljax.core.errors import UserError
from fsljax.data.labels.cell_table import CellTable, cell_text, read_text
from fsljax.data.labels.finder import Finder, is_image
from fsljax.data.naming import kept_apart

CLASS_ROOTS = ["class_roots", "class_names"]  # EasyFSL's list of class folders.
_PAIRS = ["filename", "label"]


def as_table(content: Any, path: epath.Path, finder: Finder) -> CellTable:
    """Converts a file's parsed content to a table, which has no columns if the form is not recognised."""
    if isinstance(content, dict):
        if "class_roots" in content:
            roots, names = _columns(content, *CLASS_ROOTS, path=path)
            unique_names = kept_apart(dict(zip(roots, names, strict=True)))
            return CellTable.of_values(path, CLASS_ROOTS, list(unique_names.items()))
        if "image_names" in content:  # CloserLookFewShot and S2M2.
            names, labels = _columns(content, "image_names", "image_labels", path=path)
            labels = _label_names(labels, content.get("label_names") or [], path)
            return CellTable.of_values(path, _PAIRS, list(zip(names, labels, strict=True)))
        if {"images", "annotations", "categories"} <= content.keys():
            return CellTable.of_values(path, _PAIRS, _coco(content, path))
        keyed_by_image = any(is_image(key) or finder.has_image(key) for key in content)
        if keyed_by_image and not _has_images(content, finder):
            if not all(isinstance(value, dict) for value in content.values()):
                return CellTable.of_values(path, _PAIRS, list(content.items()))
            content = [{"filename": name} | record for name, record in content.items()]
        elif _has_images(content, finder) and all(isinstance(value, list) for value in content.values()):
            if all(_has_images({key: value}, finder) for key, value in content.items() if value):  # Food-101.
                return CellTable.of_values(
                    path, _PAIRS, [(name, label) for label in content for name in content[label]]
                )
            return CellTable.of_values(
                path, list(content), list(zip(*_columns(content, *content, path=path), strict=True))
            )
    if isinstance(content, dict):  # The rows may lie under a key, beside a version or the like.
        inner = [value for value in content.values() if isinstance(value, list)]
        content = next((rows for rows in inner if rows and isinstance(rows[0], dict | list)), None)
    if isinstance(content, list) and content and all(isinstance(row, list) for row in content):
        return CellTable.of_values(path, [""] * len(content[0]), content)
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        titles = list(dict.fromkeys(title for record in content for title in record))
        return CellTable.of_values(
            path, titles, [[record.get(title) for title in titles] for record in content]
        )
    return CellTable.of_values(path, [], [])


def load(path: epath.Path) -> Any:
    """Parses a JSON file. A JSON Lines file gives the list of its lines' values."""
    text = read_text(path)
    parts = re.split(r"\r\n?|\n", text) if path.suffix.lower() == ".jsonl" else [text]
    values = []
    for before, part in enumerate(parts):
        try:
            values += [json.loads(part)] if part.strip() else []
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {before + error.lineno}: not valid JSON ({error.msg}).") from error
        except RecursionError as error:
            raise UserError(f"{path} is nested too deeply to be a list of images.") from error
    return values[0] if values and path.suffix.lower() != ".jsonl" else values


def _has_images(content: dict[str, Any], finder: Finder) -> bool:
    """Returns whether any value of `content` is a list that starts with the name of an image."""
    firsts = [value[0] for value in content.values() if isinstance(value, list) and value]
    return any(isinstance(first, str) and (is_image(first) or finder.has_image(first)) for first in firsts)


def _columns(content: dict[str, Any], *keys: str, path: epath.Path) -> list[list[str]]:
    columns: list[Any] = [content.get(key) for key in keys]
    if not all(isinstance(column, list) for column in columns) or len(set(map(len, columns))) > 1:
        raise UserError(f"In {path}, {' and '.join(keys)} must be lists of the same length.")
    return [[cell_text(cell) for cell in column] for column in columns]


def _label_names(labels: list[str], names: Sequence[str], path: epath.Path) -> list[str]:
    """Replaces numeric labels by their names, if `names` has one for each.

    `names` covers either the whole data set or only this split, whose labels need not start at 0.
    """
    if not any(label.isdecimal() for label in labels):
        return labels
    if invalid := [f"entry {n}: {label!r}" for n, label in enumerate(labels, 1) if not label.isdecimal()]:
        raise UserError(f"{path}, {invalid[0]} is not a whole number, as the other labels are.")
    if not isinstance(names, list):
        raise UserError(f"In {path}, label_names must be a list.")
    numbers = sorted({int(label) for label in labels})
    by_number = dict(zip(numbers, names, strict=True) if len(numbers) == len(names) else enumerate(names))
    if not by_number.keys() >= set(numbers):
        return labels
    unique_names = kept_apart({number: str(by_number[number]).strip() for number in numbers})
    return [unique_names[int(label)] for label in labels]


def _coco(content: dict[str, Any], path: epath.Path) -> list[tuple[str, str]]:
    try:
        files = {image["id"]: image["file_name"] for image in content["images"]}
        names = kept_apart(
            {category["id"]: cell_text(category["name"]) for category in content["categories"]}
        )
        return [(files[each["image_id"]], names[each["category_id"]]) for each in content["annotations"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is not a sound COCO file: it lacks {error}.") from error
