"""Builds a data set from the label files beside the images."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate, path_key
from fsljax.data import unlabelled
from fsljax.data.dataset import SPLITS, WHOLE, Dataset, ImageSet
from fsljax.data.labels import excel, ignored_files, label_checks, table_choice
from fsljax.data.labels.errors import ImagesWithoutLabels, MissingColumn, NoLabels
from fsljax.data.labels.finder import Finder, ListedFile
from fsljax.data.labels.label_table import LabelTable, parse
from fsljax.data.layout import Layout
from fsljax.data.naming import by_split, split_named
from fsljax.data.tree import Parts, Tree

logger = logging.getLogger(__name__)


def read_splits(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads lists that are named after their splits, such as `train.csv`.

    Returns None if there are no such lists, or if they give no labels and another reader may find some.
    """
    if not (paths := _split_files(tree)):
        return None
    finder, tables = Finder(tree), []
    faults: dict[str, UserError] = {}
    for split, path in paths.items():
        try:
            tables.append(parse(path, split, finder, layout))
        except NoLabels as error:
            faults[_name(path, tree)] = error
        except MissingColumn as error:
            if split != "test" or not tables:
                raise
            faults[_name(path, tree)] = ImagesWithoutLabels(str(error))  # A competition withholds them.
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
        places = (tree.root / name, storage.locate(name))
        return next((path for path in places if storage.exists(excel.file_and_sheet(str(path))[0])), None)

    finder, tables = Finder(tree), []
    is_one_file = found(layout.labels) and "#" not in excel.file_and_sheet(layout.labels)[1]
    for name in [layout.labels] if is_one_file else layout.labels.split(","):
        if not (path := found(name.strip())):
            raise UserError(f"--labels: there is no file {name}, here or in {tree.root}.")
        file = epath.Path(excel.file_and_sheet(str(path))[0])
        if file.suffix.lower() not in (*ignored_files.TABLES, ".lst") and ignored_files.advice(file):
            raise UserError(f"Cannot take labels from {path}. {ignored_files.advice(file)}")
        tables += _parse_sheets(_name(path, tree), finder, layout)
    return _dataset(_unsplit_if_one(tables), finder, layout)


def read_any(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads lists of any name. Returns None if class folders give the labels, or if no list does."""
    finder = Finder(tree)
    tables = table_choice.choose(finder, layout)
    return _dataset(_unsplit_if_one(tables), finder, layout) if tables else None


def _parse_sheets(name: str, finder: Finder, layout: Layout) -> list[LabelTable]:
    """Parses a file, or each sheet of a workbook that holds labels. At least one sheet must."""
    tables, errors = [], []
    for sheet in table_choice.sheets_of(name, finder.tree):
        try:
            tables.append(parse(finder.root / sheet, table_choice.split_of(sheet), finder, layout))
        except (NoLabels, MissingColumn) as error:
            errors.append(error)
    if not tables:
        raise errors[0]
    return [table for table in tables if table.of == "images"] or tables


def _dataset(tables: Sequence[LabelTable], finder: Finder, layout: Layout) -> Dataset:
    """Finds the listed images and builds the splits, warning of files that no list names."""
    tree = finder.tree
    listed = [(table, entry, file) for table in tables for entry, file in _find(table, finder)]
    found = _classes_by_split(listed, tree, layout)
    for note in (note for table in tables for note in table.notes):
        logger.warning("%s", note)
    used = [_name(table.path, tree) for table in tables]
    ignored_files.warn(tree, [*used, *(_name(path, tree) for table in tables for path in table.also_read)])
    named = {file for _, _, file in listed}
    if left := [file for file in tree.images() if file not in named]:
        logger.warning("Ignoring images in %s that no list names: %s.", tree.root, abbreviate(left, 3))

    # Images outside the root are named from their own common folder, so that they can be moved.
    outside = [os.path.dirname(file) for file in named if os.path.isabs(file)]
    base = os.path.join(os.path.commonpath(outside), "") if outside else ""
    root = str(tree.root)
    splits = {
        split: ImageSet.build(
            [file.removeprefix(base) for file in files],
            [found[split][file] for file in files],
            [os.path.join(root, file) for file in files],
        )
        for split in (*SPLITS, WHOLE)
        if (files := sorted(found.get(split, ())))
    }
    kinds = " and ".join(sorted({table.of for table in tables}))
    return Dataset(root, f"{kinds} listed in {abbreviate(used)}", splits)


def _classes_by_split(
    listed: Sequence[tuple[LabelTable, ListedFile, str]], tree: Tree, layout: Layout
) -> dict[str, dict[str, str]]:
    """Returns each split's images with their classes, from each entry with its table and its image's path."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    places: dict[str, str] = {}  # The file and line where each label first occurs.
    several: set[str] = set()  # The images that have several labels.
    for table, entry, file in listed:
        label, classes = path_key(entry.label).strip("/"), found[entry.split or WHOLE]
        if classes.setdefault(file, label) != label:
            if not layout.skip_multi_label:
                raise UserError(
                    f"{entry.where}: {file} is listed as both {classes[file]} and {label}. "
                    f"{label_checks.ONE_LABEL}"
                )
            several.add(file)
        if table.of == "images":
            places.setdefault(label, entry.where)

    def files_with(labels: Collection[str]) -> set[str]:
        return {file for classes in found.values() for file, label in classes.items() if label in labels}

    if all(table.verbatim for table, _, _ in listed) and not several:
        return found
    lists = set(label_checks.multi_labels(places) if layout.skip_multi_label else ())
    if several := several | files_with(lists):
        label_checks.warn_of_skipped(sorted(several))
    if placeholders := unlabelled.among(places, layout):
        unlabelled.warn(len(files_with(placeholders)), placeholders, tree.root)
    label_checks.check_labels(
        {k: v for k, v in places.items() if k not in lists and k not in placeholders}, layout
    )
    left_out = several | files_with(placeholders)
    plain = label_checks.plain_numbers(places, layout)
    kept = {
        split: {file: plain.get(label, label) for file, label in classes.items() if file not in left_out}
        for split, classes in found.items()
    }
    if not any(kept.values()):
        raise UserError(f"No image in {tree.root} has exactly one label.")
    return kept


def _find(table: LabelTable, finder: Finder) -> Iterator[tuple[ListedFile, str]]:
    """Pairs each entry with the path of each image that it names. An entry that names none is an error."""
    listed = table.entries
    if incomplete := [entry for entry in listed if not (entry.label and entry.target)]:
        raise UserError(f"{incomplete[0].where}: a path or a class is missing. Fix or remove the entry.")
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
