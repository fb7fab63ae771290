"""A list for each split, of images or of classes, in CSV, plain text or JSON."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from fsljax.core.errors import UserError
from fsljax.data.dataset import Dataset, ImageSet
from fsljax.data.images import SUFFIXES
from fsljax.data.sources.finder import Entry, Finder
from fsljax.data.sources.folders import entries
from fsljax.data.sources.naming import by_split, some, split_named
from fsljax.data.tables import SEPARATORS, Row, path_key, read_table, read_text, split_rows

logger = logging.getLogger(__name__)

_IMAGE = {"filename": ("imagename", "path", "filepath", "imagepath", "file", "image")}
_CLASS = {"classname": ("label", "class", "wnid", "category", "synset", "species", "classes", "labels")}


class _Listing(NamedTuple):
    of: str  # "images" or "classes".
    entries: list[Entry]


def read(root: epath.Path) -> Dataset | None:
    paths = _split_files(root)
    if not paths:
        return None
    finder = Finder(root)
    parsed = {split: _parse(path, finder) for split, path in paths.items()}
    listings = {split: listing for split, listing in parsed.items() if listing and listing.entries}
    if strange := [str(paths[split]) for split in paths if split not in listings]:
        message = f"{strange[0]} lists neither images (columns filename,label) nor class folders of {root}."
        if listings or (len(paths) > 1 and not any(map(split_named, entries(root)[0]))):
            raise UserError(f"{message} Put or link the images there, or move the list away.")
        logger.warning("%s Ignoring it.", message)
        return None

    found = {split: _find(listing, finder) for split, listing in listings.items()}
    # Images outside the root are named from their own common folder, so that they can be moved.
    outside = [os.path.dirname(file) for files in found.values() for file in files if os.path.isabs(file)]
    base = os.path.join(os.path.commonpath(outside), "") if outside else ""
    splits = {
        split: ImageSet.build(
            [file.removeprefix(base) for file in files],
            list(files.values()),
            [os.path.join(root, file) for file in files],
        )
        for split, files in found.items()
    }
    kinds = " and ".join(sorted({listing.of for listing in listings.values()}))
    return Dataset(str(root), f"{kinds} listed in {', '.join(path.name for path in paths.values())}", splits)


def _split_files(root: epath.Path) -> dict[str, epath.Path]:
    found = {}
    for folder in _list_folders(root):
        files = [os.path.splitext(file) for file in entries(folder)[1]]
        for kind in (".csv", ".tsv", ".json", ".txt"):
            stems = {stem + suffix: stem for stem, suffix in files if suffix.lower() == kind}
            if lists := by_split(stems, folder):
                found[str(folder)] = {split: folder / file for split, file in lists.items()}
                break
        if str(root) in found:
            break
    if len(found) > 1:
        raise UserError(f"There are split lists in {some(list(found))}. Copy the ones you want to {root}.")
    return next(iter(found.values()), {})


def _list_folders(root: epath.Path) -> Iterator[epath.Path]:
    yield root
    for name in entries(root)[0]:
        if name.lower() in ("split", "splits", "filelists"):
            yield root / name
            yield from (root / name / inner for inner in entries(root / name)[0])


def _parse(path: epath.Path, finder: Finder) -> _Listing | None:
    if path.suffix.lower() == ".json":
        return _parse_json(path)
    rows = read_table(path, _IMAGE | _CLASS) or read_table(path, _IMAGE) or read_table(path, _CLASS)
    rows = rows or _headless_rows(path, finder)
    if not rows:
        return None
    if not any(_is_image(cells[0]) for _, cells in rows):
        return _Listing("classes", [Entry(cells[0], cells[0], f"{path}, line {n}") for n, cells in rows])
    labelled = any(any(cells[1:2]) for _, cells in rows)
    listed = [
        Entry(cells[0], "".join(cells[1:2]) if labelled else _folder(cells[0]), f"{path}, line {line}")
        for line, cells in rows
    ]
    return _Listing("images", listed)


def _headless_rows(path: epath.Path, finder: Finder) -> list[Row]:
    """With no header to tell the separator, the one that makes sense of the most first cells."""

    def known(rows: list[Row]) -> int:
        return sum(_is_image(cells[0]) or finder.has_class(cells[0]) for _, cells in rows)

    text = read_text(path)
    rows = max((split_rows(text, separator, path) for separator in "\0" + SEPARATORS), key=known)
    return rows if known(rows) else []


def _parse_json(path: epath.Path) -> _Listing | None:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    if not isinstance(content, dict):
        return None
    if "class_roots" in content:  # EasyFSL.
        of, (targets, labels) = "classes", _columns(content, "class_roots", "class_names", path)
    elif "image_names" in content:  # CloserLookFewShot and S2M2.
        of, (targets, labels) = "images", _columns(content, "image_names", "image_labels", path)
        labels = _label_names(labels, content.get("label_names") or [], path)
    else:
        return None
    pairs = enumerate(zip(targets, labels, strict=True), start=1)
    return _Listing(of, [Entry(target, label, f"{path}, entry {n}") for n, (target, label) in pairs])


def _columns(content: dict[str, Any], first: str, second: str, path: epath.Path) -> list[list[str]]:
    columns: list[Any] = [content.get(first), content.get(second)]
    if not all(isinstance(column, list) for column in columns) or len(columns[0]) != len(columns[1]):
        raise UserError(f"In {path}, {first} and {second} must be lists of the same length.")
    return [["" if cell is None else str(cell).strip().removesuffix(".0") for cell in c] for c in columns]


def _label_names(labels: list[str], names: Sequence[str], path: epath.Path) -> list[str]:
    """`names` covers either the whole data set, or only this split, whose labels need not start at 0."""
    if not any(label.isdecimal() for label in labels):
        return labels
    if strange := [f"entry {n}: {label!r}" for n, label in enumerate(labels, 1) if not label.isdecimal()]:
        raise UserError(f"{path}, {strange[0]} is not a whole number, as the other labels are.")
    numbers = sorted({int(label) for label in labels})
    by_number = dict(zip(numbers, names, strict=True) if len(numbers) == len(names) else enumerate(names))
    if not by_number.keys() >= set(numbers):
        return labels
    return [str(by_number[int(label)]).strip() for label in labels]


def _find(listing: _Listing, finder: Finder) -> dict[str, str]:
    """Each image's class, by its path."""
    listed = listing.entries
    if unlabelled := [entry for entry in listed if not (entry.label and entry.target)]:
        raise UserError(f"{unlabelled[0].where}: a path or a class is missing. Fix or remove the entry.")
    if listing.of == "classes":
        found = [finder.class_images(entry) for entry in listed]
    else:
        found = [[file] if file else [] for file in finder.images(listed)]
    if missing := [entry for entry, files in zip(listed, found, strict=True) if not files]:
        what = "folder of images" if listing.of == "classes" else f"image of class {missing[0].label!r}"
        others = f", nor for {len(missing) - 1:,} more entries" if len(missing) > 1 else ""
        raise UserError(
            f"{missing[0].where}: found no {what} for {missing[0].target!r} under {finder.root}{others}. "
            "Put or link the images there, or correct the list."
        )
    classes: dict[str, str] = {}
    for entry, files in zip(listed, found, strict=True):
        label = path_key(entry.label).strip("/")
        for file in files:
            if classes.setdefault(file, label) != label:
                raise UserError(f"{entry.where}: {file} is listed as both {classes[file]} and {label}.")
    return dict(sorted(classes.items()))


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _folder(target: str) -> str:
    return path_key(target).rpartition("/")[0].rpartition("/")[2]
