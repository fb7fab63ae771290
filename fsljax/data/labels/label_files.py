"""Chooses which list files beside the images hold the labels, and builds a data set from them."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import StorageError, UserError
from fsljax.core.text import abbreviate, path_key
from fsljax.data.dataset import SPLITS, WHOLE, Dataset, ImageSet
from fsljax.data.labels import ignored_files, label_checks
from fsljax.data.labels.finder import Finder, ListedFile
from fsljax.data.labels.label_table import ImagesWithoutLabels, LabelTable, NoLabels, parse
from fsljax.data.layout import NONE, Layout
from fsljax.data.naming import by_split, grouping, split_in, split_named
from fsljax.data.tree import Parts, Tree

logger = logging.getLogger(__name__)

_MAX_TABLES = 20  # At most this many tables are opened to see whether they hold labels.
_MAX_TABLE_BYTES = 64 * 2**20  # Beside class folders, a table of more bytes is reported but not opened.


def read_splits(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads lists that are named after their splits, such as `train.csv`.

    Returns None if there are no such lists, or if they give no labels and another reader may find some.
    """
    if not (paths := _split_files(tree)):
        return None
    finder, tables, faults = Finder(tree), [], {}
    for split, path in paths.items():
        try:
            tables.append(parse(path, split, finder, layout))
        except NoLabels as error:
            faults[_name(path, tree)] = error
    unusable = [error for error in faults.values() if not isinstance(error, ImagesWithoutLabels)]
    if unusable and (tables or (len(paths) > 1 and not any(map(split_named, tree.subfolders())))):
        remedy = "Put or link the images there, or correct or remove the list."
        raise UserError(f"{unusable[0]} {remedy}{ignored_files.about_archives(tree)}")
    if not tables:
        return None
    if len(tables) > 1 and not layout.split_column:
        named = {path: split for split, path in paths.items()}
        odd = [entry for each in tables for entry in each.entries if entry.split != named[each.path]]
        if odd:
            layout.raise_if_ambiguous(
                f"{odd[0].where}: a column says {odd[0].split}, and the file's name another split. Follow "
                "the column with --split-column NAME, or the names with --split-column none."
            )
            tables = [
                each._replace(entries=[entry._replace(split=named[each.path]) for entry in each.entries])
                for each in tables
            ]
    tree.rejected |= {name: str(error) for name, error in faults.items()}
    return _dataset(tables, finder, layout)


def read_named(tree: Tree, layout: Layout) -> Dataset:
    """Reads the lists that the user named with `--labels`."""

    def found(name: str) -> epath.Path | None:
        return next((path for path in (tree.root / name, storage.locate(name)) if storage.exists(path)), None)

    finder, tables = Finder(tree), []
    for name in [layout.labels] if found(layout.labels) else layout.labels.split(","):
        if not (path := found(name.strip())):
            raise UserError(f"--labels: there is no file {name}, here or in {tree.root}.")
        if path.suffix.lower() not in (*ignored_files.TABLES, ".lst") and (
            advice := ignored_files.advice(path)
        ):
            raise UserError(f"Cannot take labels from {path}. {advice}")
        tables.append(parse(path, _split_of(_name(path, tree)), finder, layout))
    return _dataset(_unsplit_if_one(tables), finder, layout)


def read_any(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads lists of any name. Returns None if class folders give the labels, or if no list does.

    For a table that is opened but not used, the reason is recorded in `tree.rejected`.
    """
    finder, tables = Finder(tree), {}
    column_named = layout.image_column or layout.split_column or layout.label_column
    has_classes = tree.names_classes() and not column_named
    for name in ignored_files.tables(tree)[:_MAX_TABLES]:
        if has_classes and (storage.files.look_up(tree.root / name) or (0, 0))[1] > _MAX_TABLE_BYTES:
            continue
        try:
            table = parse(tree.root / name, _split_of(name), finder, layout)
        except StorageError:
            raise
        except UserError as error:
            if not (has_classes or isinstance(error, NoLabels)) and ignored_files.sounds_like_labels(name):
                raise
            is_prose = has_classes and type(error) is NoLabels and name.lower().endswith(".txt")
            if not is_prose or ignored_files.sounds_like_labels(name):
                tree.rejected[name] = (
                    str(error).replace(str(tree.root / name), "It", 1).replace("It, ", "In ", 1)
                )
            continue
        known = sum(finder.has_image(entry.target) for entry in table.entries)
        if table.of == "images" and 2 * known > len(table.entries):
            tables[name] = table
    if has_classes or layout.class_level:
        for name, table in tables.items():
            tree.rejected[name] = _against_folders(name, table, finder, layout)
        return None
    if not tables:
        return None
    splits = {_split_of(name) for name in tables} - {None}
    one_a_folder = len({os.path.basename(name) for name in tables}) == 1
    if len(splits) < len(tables) and not (one_a_folder and len(ignored_files.tables(tree)) <= _MAX_TABLES):
        choices = abbreviate([f"--labels {name}" for name in tables], 10)
        raise UserError(
            f"Several tables in {tree.root} label its images. Say which to use: {choices}. "
            "Give one for each split with commas between."
        )
    return _dataset(_unsplit_if_one(list(tables.values())), finder, layout)


def _against_folders(name: str, table: LabelTable, finder: Finder, layout: Layout) -> str:
    """Returns the reason why the class folders are used instead of this list.

    If the list seems to hold labels and they disagree with the folders, the user is asked to choose.
    """
    try:
        found = zip(table.entries, finder.images([e._replace(label="") for e in table.entries]), strict=True)
        pairs = [(entry.label, path_key(file).split("/")[:-1]) for entry, file in found if file]
    except UserError:  # Each class folder has its own 1.jpg.
        pairs = []
    labels = [label for label, _ in pairs]
    levels = [slice(None), *(slice(at, at + 1) for at in range(4))]
    agree = grouping(labels) in (grouping(tuple(folders[level]) for _, folders in pairs) for level in levels)
    if not agree and not layout.class_level and (table.titled or ignored_files.sounds_like_labels(name)):
        layout.raise_if_ambiguous(
            f"{table.path} and the folders give different classes. Follow the table with --labels {name}, "
            f"or the folders with --labels {NONE}."
        )
    return "The folders give the classes. To take classes and splits from a table, name it with --labels."


def _dataset(tables: Sequence[LabelTable], finder: Finder, layout: Layout) -> Dataset:
    """Finds the listed images and builds the splits, warning of files that no list names."""
    tree = finder.tree
    found: dict[str, dict[str, str]] = defaultdict(dict)  # Each split's images, with their classes.
    places: dict[str, str] = {}  # The file and line where each label first occurs.
    for table in tables:
        for entry, file in _find(table, finder):
            label, classes = path_key(entry.label).strip("/"), found[entry.split or WHOLE]
            if classes.setdefault(file, label) != label:
                raise UserError(
                    f"{entry.where}: {file} is listed as both {classes[file]} and {label}. "
                    "An image cannot have several labels."
                )
            if table.of == "images":
                places.setdefault(label, entry.where)
    label_checks.check_labels(places, layout)

    for note in (note for table in tables for note in table.notes):
        logger.warning("%s", note)
    used = [_name(table.path, tree) for table in tables]
    ignored_files.warn(tree, used)
    listed = {file for files in found.values() for file in files}
    if left := [file for file in tree.images() if file not in listed]:
        logger.warning("Ignoring images in %s that no list names: %s.", tree.root, abbreviate(left, 3))

    # Images outside the root are named from their own common folder, so that they can be moved.
    outside = [os.path.dirname(file) for file in listed if os.path.isabs(file)]
    base = os.path.join(os.path.commonpath(outside), "") if outside else ""
    root = str(tree.root)
    splits = {
        split: ImageSet.build(
            [file.removeprefix(base) for file in files],
            [found[split][file] for file in files],
            [os.path.join(root, file) for file in files],
        )
        for split in (*SPLITS, WHOLE)
        if (files := sorted(found[split]))
    }
    kinds = " and ".join(sorted({table.of for table in tables}))
    return Dataset(root, f"{kinds} listed in {abbreviate(used)}", splits)


def _find(table: LabelTable, finder: Finder) -> Iterator[tuple[ListedFile, str]]:
    """Pairs each entry with the path of each image that it names. An entry that names none is an error."""
    listed = table.entries
    if unlabelled := [entry for entry in listed if not (entry.label and entry.target)]:
        raise UserError(f"{unlabelled[0].where}: a path or a class is missing. Fix or remove the entry.")
    if table.of == "classes":
        found = [finder.class_images(entry) for entry in listed]
    else:
        found = [[file] if file else [] for file in finder.images(listed)]
    if missing := [entry for entry, files in zip(listed, found, strict=True) if not files]:
        what = "folder of images" if table.of == "classes" else f"image of class {missing[0].label!r}"
        others = f", nor for {len(missing) - 1:,} more entries" if len(missing) > 1 else ""
        raise UserError(
            f"{missing[0].where}: found no {what} for {missing[0].target!r} under {finder.root}{others}. "
            f"Put or link the images there, or correct the list.{ignored_files.about_archives(finder.tree)}"
            + (finder.about_lookalike(missing[0].target) if table.of == "images" else "")
        )
    return ((entry, file) for entry, files in zip(listed, found, strict=True) for file in files)


def _unsplit_if_one(tables: list[LabelTable]) -> list[LabelTable]:
    """Removes the entries' splits, unless there are at least two splits and every entry has one."""
    splits = {entry.split for table in tables for entry in table.entries}
    if len(splits) > 1 and None not in splits:
        return tables
    if len(splits) > 1 or len(tables) > 1:
        names = abbreviate([table.path.name for table in tables])
        logger.warning("Taking %s as one set, since their names do not tell their splits apart.", names)
    return [each._replace(entries=[entry._replace(split=None) for entry in each.entries]) for each in tables]


def _name(path: epath.Path, tree: Tree) -> str:
    return str(path).removeprefix(os.path.join(tree.root, ""))


def _split_of(name: str) -> str | None:
    """Returns the split implied by a file's name, or else by a folder between the file and the root."""
    parts = [os.path.basename(name)] if os.path.isabs(name) else name.split("/")
    return next(filter(None, map(split_in, reversed(parts))), None)


def _split_files(tree: Tree) -> dict[str, epath.Path]:
    """Returns the list file of each split. Lists in the root take precedence over those in subfolders."""
    found = {}
    for parts in _list_folders(tree):
        folder = tree.root.joinpath(*parts)
        files = [os.path.splitext(file) for file in tree.others_in(parts)]
        for kind in (".csv", ".tsv", ".json", ".txt"):
            stems = {stem + suffix: stem for stem, suffix in files if suffix.lower() == kind}
            if lists := by_split(stems, folder):
                found[str(folder)] = {split: folder / file for split, file in lists.items()}
                break
        if found and not parts:
            break
    if len(found) > 1:
        raise UserError(
            f"There are split lists in {abbreviate(list(found))}. Name yours with --labels A,B,C."
        )
    return next(iter(found.values()), {})


def _list_folders(tree: Tree) -> Iterator[Parts]:
    """Yields the folders in which lists of splits are usually kept."""
    yield ()
    for name in tree.subfolders():
        if name.lower() in ("split", "splits", "filelists"):
            yield (name,)
            yield from ((name, inner) for inner in tree.subfolders((name,)))
