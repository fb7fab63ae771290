"""Parses one list file into entries, each with an image or a class folder, its class and its split."""

import os
from collections import Counter
from typing import NamedTuple

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate, path_key
from fsljax.data.labels import addresses, columns, formats, json_tables, own_tables
from fsljax.data.labels.cell_table import CellTable, is_number
from fsljax.data.labels.errors import EmptyLabelColumn, ImagesWithoutLabels, NoLabels
from fsljax.data.labels.export import Export
from fsljax.data.labels.finder import Finder, ListedFile, is_image
from fsljax.data.layout import Layout
from fsljax.data.naming import are_containers


class LabelTable(NamedTuple):
    """The parsed content of one list file."""

    path: epath.Path
    of: str  # What the entries name: "images" or "classes".
    entries: list[ListedFile]
    notes: list[str]  # Warnings to log if the list is used.
    titled: bool = False  # Whether a column's title says that it holds classes.
    tool: str = ""  # The labelling tool that wrote the file, if its labels are those of whole images.
    also_read: tuple[epath.Path, ...] = ()  # Other files that were needed, such as a list of class names.
    verbatim: bool = False  # Whether the labels were chosen from a list of classes, and so hold no slips.


def parse(path: epath.Path, split: str | None, finder: Finder, layout: Layout) -> LabelTable:
    """Reads and interprets a label file of any format.

    `split` is the split that the file's name or folder implies. A column of splits overrides it.
    """
    return of(formats.read(path, finder, layout), path, split, finder, layout)


def of(
    content: CellTable | Export, path: epath.Path, split: str | None, finder: Finder, layout: Layout
) -> LabelTable:
    """Interprets the content of the file at `path`, as `parse` does."""
    if isinstance(content, CellTable):
        verbatim = False
        if layout.label_column in ("", "label") and not (layout.split_column or layout.original_rules):
            verbatim = own_tables.is_labels(content)
            if verbatim or own_tables.is_answers(content):
                content = own_tables.labelled_rows(content, finder)
        table = _of_cells(content, path, split, finder, layout)._replace(verbatim=verbatim)
    else:
        table = _of_export(content, path, split, layout)
    if folder := tuple(os.path.relpath(path, finder.root).split(os.sep)[:-1]):
        table = table._replace(entries=[entry._replace(folder=folder) for entry in table.entries])
    return table


def _of_export(export: Export, path: epath.Path, split: str | None, layout: Layout) -> LabelTable:
    field = export.field(layout)
    notes: list[str] = []
    entries = [entry._replace(split=entry.split or split) for entry in export.entries(field, layout, notes)]
    tool = "" if field in export.minor_fields else export.tool
    return LabelTable(
        path, of="images", entries=entries, notes=notes, titled=True, tool=tool, also_read=export.also_read
    )


def _of_cells(
    table: CellTable, path: epath.Path, split: str | None, finder: Finder, layout: Layout
) -> LabelTable:
    if not table.rows and (table.titles or table.unit != "entry"):
        raise NoLabels(f"{path} has no rows.")
    image = columns.image_place(table, finder, layout)
    if (place := _class_place(table, image, finder)) is not None:
        targets = table.column(place)
        names = table.column(1) if table.titles == json_tables.CLASS_ROOTS else targets
        entries = [
            ListedFile(target, name, table.where(index), split)
            for index, (target, name) in enumerate(zip(targets, names, strict=True))
        ]
        return LabelTable(path, of="classes", entries=entries, notes=[])
    if image is None:
        about = f" {table.about_columns()}" if any(table.titles) else ""
        raise NoLabels(f"{path} lists neither images nor class folders of {finder.root}.{about}")

    notes = _extra_cells(table)
    targets, split_place = table.column(image), columns.split_place(table, image, layout)
    if addresses.is_address(targets[0]) and not layout.original_rules:
        targets = addresses.local_paths(targets, finder)
    folders = [_folder(target, layout) for target in targets]
    labels = columns.classes(table, (image, split_place), folders, layout, notes)
    splits = [split] * len(targets) if split_place is None else columns.splits(table, split_place)
    entries = [
        ListedFile(target, label, table.where(index), own)
        for index, (target, label, own) in enumerate(zip(targets, labels or folders, splits, strict=True))
    ]
    titled = any(any(table.column(place)) for place in columns.titled_as_classes(table, layout))
    if labels and not any(labels) and not layout.original_rules:
        raise EmptyLabelColumn(f"{path} has no labels, since its column {layout.label_column} is empty.")
    if not labels:
        entries = _by_folder(entries, table, finder, layout)
    return LabelTable(path, of="images", entries=entries, notes=notes, titled=titled)


def _class_place(table: CellTable, image: int | None, finder: Finder) -> int | None:
    """Returns the index of the column of class folders, or None if the table is not a list of classes."""
    if not table.rows or table.titles == json_tables.CLASS_ROOTS:
        return 0 if table.rows else None
    titled = table.titled(columns.CLASS)
    place = titled[0] if titled else 0
    cells = table.column(place)
    if image is None:
        images_meant = table.titled(columns.IMAGE) and len(set(cells)) < len(cells)
        return place if not images_meant and (titled or any(map(finder.has_class, cells))) else None
    # Class folders and images may both be numbered, so a cell can match an image and yet mean a class.
    plain = not table.titled(columns.IMAGE) and not any(map(is_image, table.column(image)))
    return place if plain and len(set(cells)) == len(cells) and all(map(finder.has_class, cells)) else None


def _extra_cells(table: CellTable) -> list[str]:
    """Returns a warning if rows have cells beyond the header, or raises if those cannot be ignored.

    They can be ignored if every row has equally many, and none can be the rest of a label that was split at a
    separator.
    """
    extras = [[cell for cell in cells[len(table.titles) :] if cell] for _, cells in table.rows]
    if not any(extras):
        return []
    labelled_before = any(place < len(table.titles) - 1 for place in table.titled(columns.CLASS))
    numbers = all(is_number(cell) for cells in extras for cell in cells)
    if len(set(map(len, extras))) > 1 or not (numbers or labelled_before):
        raise UserError(
            f"{table.where(next(index for index, cells in enumerate(extras) if cells))}: more cells than the "
            f"{'header has' if any(table.titles) else 'other rows have'}. Quote cells with separators. "
            "An image cannot have several labels."
        )
    return [f"Ignoring the {len(extras[0])} cells beyond the header in each row of {table.path}."]


def _folder(target: str, layout: Layout) -> str:
    """Returns the class that a listed path implies: its last folder, or the levels that `layout` selects."""
    folders = path_key(target).strip("/").split("/")[:-1]
    if layout.class_level and max(layout.levels) <= len(folders):
        return "/".join(folders[level - 1] for level in layout.levels)
    return "".join(folders[-1:])


def _by_folder(
    entries: list[ListedFile], table: CellTable, finder: Finder, layout: Layout
) -> list[ListedFile]:
    """Labels each image with the name of its folder, for a list that has no column of labels."""
    if not all(entry.label for entry in entries):
        found = zip(entries, finder.images(entries), strict=True)
        entries = [entry._replace(label=entry.label or _folder(file or "", layout)) for entry, file in found]
    if are_containers({entry.label for entry in entries} - {""}):
        raise ImagesWithoutLabels(
            f"{table.path} has no labels. {table.about_columns()} Add a column of them, or name it with "
            "--label-column."
        )
    paths = {(entry.label, path_key(entry.target).rpartition("/")[0]) for entry in entries}
    twice = [label for label, count in Counter(label for label, _ in paths).items() if count > 1]
    if twice and not layout.levels:
        namesakes = sorted(path for label, path in paths if label == min(twice))
        layout.raise_if_ambiguous(
            f"{table.path} has no labels, and lists folders of the same name: {abbreviate(namesakes, 3)}. "
            "Say which folders of a listed path name the class, as in --class-level 2 or --class-level 1,2."
        )
    return entries
