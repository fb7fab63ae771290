"""Chooses the tables or exports beside the images that hold the labels, unless the folders do."""

import dataclasses
import functools
import os
import re
import shlex
from collections.abc import Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import StorageError, UserError
from fsljax.core.text import abbreviate, path_key
from fsljax.data import unlabelled
from fsljax.data.labels import excel, formats, ignored_files, label_table
from fsljax.data.labels.cell_table import CellTable
from fsljax.data.labels.errors import EmptyLabelColumn, MissingColumn, NoLabels
from fsljax.data.labels.export import Export
from fsljax.data.labels.finder import Finder, is_image
from fsljax.data.labels.label_table import LabelTable
from fsljax.data.layout import NONE, Layout
from fsljax.data.naming import grouping, split_in, words_in
from fsljax.data.tree import Tree

_MAX_TABLES = 20  # At most this many tables are opened to see whether they hold labels.
_MAX_TABLE_BYTES = 64 * 2**20  # Beside class folders, a table of more bytes is reported but not opened.
_EXPORT_SIGNS = re.compile(rb'completed_by|annotation_id|<annotations>|"filepath"')


@dataclasses.dataclass
class _Candidate:
    """A file that was opened, with either its labels or the error that it gave."""

    name: str
    finder: Finder
    content: CellTable | Export | None = None  # None if the file could not be read at all.
    table: LabelTable | None = None
    error: UserError | None = None

    @functools.cached_property
    def images(self) -> frozenset[str]:
        """The images that the file names and that are there, by `_image_key`."""
        return frozenset() if self.content is None else _named_images(self.content, self.finder)

    @property
    def is_export(self) -> bool:
        return isinstance(self.content, Export)

    @property
    def flag(self) -> str:
        return f"--labels {shlex.quote(self.name)}"

    @property
    def sounds_like_labels(self) -> bool:
        return self.is_export or ignored_files.sounds_like_labels(self.name)

    def overshadows(self, other: "_Candidate") -> bool:
        """Returns whether `other` is a side table: one for at most half of this table's images.

        A table of a split is none, and neither is one that looks more like labels than this one does.
        """
        if (
            not other.images <= self.images
            or 2 * len(other.images) > len(self.images)
            or split_of(other.name)
        ):
            return False
        if self.table and other.table and other.table.titled and not self.table.titled:
            return False
        return self.sounds_like_labels or not other.sounds_like_labels


def choose(finder: Finder, layout: Layout) -> list[LabelTable]:
    """Returns the tables that hold the labels. There are none if the folders give them, or if nothing does.

    For each table that is opened but not used, the reason is recorded in the tree's `rejected`.
    """
    tree = finder.tree
    column_named = layout.image_column or layout.split_column or layout.label_column
    has_classes = tree.without(unlabelled.folders(tree, layout)).names_classes() and not column_named
    names = ignored_files.tables(tree, layout)
    opened = [name for name in names[:_MAX_TABLES] if not (has_classes and _is_too_large(tree.root / name))]
    candidates = [_open(sheet, finder, layout) for name in opened for sheet in sheets_of(name, tree)]
    usable = {each.name: each.table for each in candidates if each.table}
    for each in candidates:
        if each.error:
            _report_error(each, [other for other in candidates if other.table], tree, layout, has_classes)
    if has_classes or layout.class_level:
        # A tool keeps images in folders of its own, such as project numbers, so its export overrides them.
        exports = {name: t for name, t in usable.items() if t.tool and not _names_folders(t, finder)}
        if layout.class_level or not exports:
            for name, table in usable.items():
                tree.rejected[name] = _against_folders(name, table, finder, layout)
            return []
        _ask_if_only_a_sample([each for each in candidates if each.name in exports], tree, layout)
        for table in exports.values():
            table.notes.append(
                f"Taking the classes from {table.tool}'s {table.path}. --labels {NONE} uses the folders."
            )
        usable = exports
    chosen = [each for each in candidates if each.name in usable]
    one_a_folder = len({os.path.basename(name) for name in usable}) == 1 and len(names) <= _MAX_TABLES
    if not (one_a_folder or _one_a_split(chosen)):
        chosen = _without_side_tables(chosen, tree)
        if not _one_a_split(chosen):
            raise UserError(
                f"Several tables in {tree.root} label its images. Say which to use: "
                f"{abbreviate([each.flag for each in chosen], 10)}. To use several, put commas between them."
            )
    return [usable[each.name] for each in chosen]


def sheets_of(name: str, tree: Tree) -> list[str]:
    """Returns a name for each sheet of a workbook that has several. Any other file keeps its one name."""
    if not name.lower().endswith(excel.SUFFIXES):
        return [name]
    try:
        sheets = excel.sheets(tree.root / name)
    except UserError:  # Reading the file will give the same error, in the place that reports it.
        return [name]
    return [f"{name}#{sheet}" for sheet in sheets] if len(sheets) > 1 else [name]


def split_of(name: str) -> str | None:
    """Returns the split implied by a file's name, or else by a folder between the file and the root."""
    parts = [os.path.basename(name)] if os.path.isabs(name) else name.split("/")
    return next(filter(None, map(split_in, reversed(parts))), None)


def _is_too_large(path: epath.Path) -> bool:
    """Returns whether a file is too large to open only for a comparison with the class folders.

    An export is opened at any size, since it would override the folders.
    """
    size = (storage.files.look_up(path) or (0, 0))[1]
    return size > _MAX_TABLE_BYTES and not _EXPORT_SIGNS.search(storage.read_bytes(path, 2**16))


def _open(name: str, finder: Finder, layout: Layout) -> _Candidate:
    """Reads a file. The result has neither a table nor an error if the file is about other images."""
    path, candidate = finder.root / name, _Candidate(name, finder)
    try:
        candidate.content = formats.read(path, finder, layout)
        table = label_table.of(candidate.content, path, split_of(name), finder, layout)
    except StorageError:
        raise
    except UserError as error:
        candidate.error = error
        return candidate
    known = sum(finder.has_image(entry.target) for entry in table.entries)
    if table.of == "images" and (2 * known > len(table.entries) or (known and table.tool)):
        candidate.table = table
    elif table.tool:
        finder.tree.rejected[name] = (
            f"The images that it names are not here, such as {table.entries[0].target}."
        )
    return candidate


def _named_images(content: CellTable | Export, finder: Finder) -> frozenset[str]:
    """Returns the images that an export names, or that the column of a table with the most images does."""
    if isinstance(content, Export):
        columns = [[annotation.image for annotation in content.annotations]]
    else:
        columns = [content.column(place) for place in range(len(content.titles))]
    likeliest = max(columns, key=lambda cells: sum(map(finder.has_image, set(cells[:200]))), default=[])
    return frozenset(_image_key(cell) for cell in likeliest if finder.has_image(cell))


def _image_key(target: str) -> str:
    """Returns an image's name without folder and suffix, which is the same however a table writes it."""
    name = path_key(target).rpartition("/")[2]
    return name.rpartition(".")[0] if is_image(name) else name


def _report_error(
    failed: _Candidate, usable: Sequence[_Candidate], tree: Tree, layout: Layout, has_classes: bool
) -> None:
    """Raises a file's error if the labels are probably in that file, and otherwise records it."""
    error, name = failed.error, failed.name
    assert error is not None
    if has_classes:
        if failed.is_export and failed.images and not any(each.is_export for each in usable):
            layout.raise_if_ambiguous(f"{error}\nIf the folders are the classes, give --labels {NONE}.")
    elif not _is_replaced(failed, usable):
        if failed.sounds_like_labels and not isinstance(error, NoLabels):
            raise error
        meant_for_labels = isinstance(error, EmptyLabelColumn) or not isinstance(error, NoLabels)
        if meant_for_labels and usable and all(failed.overshadows(each) for each in usable):
            others = abbreviate([each.flag for each in usable])
            layout.raise_if_ambiguous(f"{error}\nTo use a table that lists fewer images, give {others}.")
    is_prose = has_classes and type(error) is NoLabels and name.lower().endswith(".txt")
    if not is_prose or failed.sounds_like_labels:
        path = str(tree.root / name)
        reason = str(error)
        if reason.startswith(path):
            reason = (
                reason.replace(f"{path}, ", "In ", 1)
                if reason[len(path)] == ","
                else f"It{reason[len(path) :]}"
            )
        tree.rejected[name] = reason.replace(path, name)


def _is_replaced(failed: _Candidate, usable: Sequence[_Candidate]) -> bool:
    """Returns whether the usable tables make it unnecessary to read the one that failed."""
    if not usable:
        return False
    covered = failed.images <= frozenset().union(*(each.images for each in usable))
    if isinstance(failed.error, MissingColumn):
        return covered or split_of(failed.name) == "test"  # A competition withholds the test labels.
    # A table of the same images as an export or a workbook was probably made from it.
    is_original = failed.is_export or excel.file_and_sheet(failed.name)[0].lower().endswith(excel.SUFFIXES)
    return bool(failed.images) and covered and (is_original or any(t.overshadows(failed) for t in usable))


def _one_a_split(candidates: Sequence[_Candidate]) -> bool:
    splits = {split_of(each.name) for each in candidates} - {None}
    return len(candidates) < 2 or len(splits) == len(candidates)


def _without_side_tables(candidates: Sequence[_Candidate], tree: Tree) -> list[_Candidate]:
    """Drops each table that another overshadows, or that only repeats another in a second format."""
    kept: dict[frozenset[tuple[str, str, str | None]], _Candidate] = {}
    for each in candidates:
        assert each.table is not None
        labelling = frozenset((_image_key(e.target), e.label, e.split) for e in each.table.entries)
        if larger := next((other for other in candidates if other.overshadows(each)), None):
            tree.rejected[each.name] = f"{larger.name} lists more of the images. To use it, give {each.flag}."
        elif labelling in kept:
            tree.rejected[each.name] = f"{kept[labelling].name} gives the same labels."
        else:
            kept[labelling] = each
    return list(kept.values())


def _names_folders(table: LabelTable, finder: Finder) -> bool:
    """Returns whether most of a table's classes have a folder of the same name."""
    classes = {entry.label for entry in table.entries}
    return 2 * sum(map(finder.has_class, classes)) > len(classes)


def _ask_if_only_a_sample(exports: Sequence[_Candidate], tree: Tree, layout: Layout) -> None:
    """Asks whether the folders give the classes, if the exports name only a few images of several folders.

    A sample of a sorted data set is often labelled for another purpose, such as a review of its quality.
    Folders that are only numbered are the tool's own, and need no question.
    """
    named = frozenset().union(*(each.images for each in exports))
    sampled = {
        parts: len(files)
        for parts, files in tree.items()
        if parts and words_in(parts[-1]) and not named.isdisjoint(map(_image_key, files))
    }
    total = sum(sampled.values())
    covered = sum(_image_key(file) in named for parts in sampled for file in tree[parts])
    if len(sampled) > 1 and 2 * covered < total:
        names = ",".join(each.name for each in exports)
        layout.raise_if_ambiguous(
            f"In {tree.root}, {names} names only {covered:,} of the {total:,} images in "
            f"{abbreviate(['/'.join(parts) for parts in sampled], 3)}, and gives other classes than the "
            f"folders. Follow it with --labels {shlex.quote(names)}, or the folders with --labels {NONE}."
        )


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
            f"{table.path} and the folders give different classes. Follow the table with "
            f"--labels {shlex.quote(name)}, or the folders with --labels {NONE}."
        )
    return "The folders give the classes. To take classes and splits from a table, name it with --labels."
