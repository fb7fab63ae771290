"""Reads a label file in whichever format it has, as a table or as a labelling tool's export."""

import dataclasses

from etils import epath

from fsljax.core.errors import UserError
from fsljax.data.downloads import check_download
from fsljax.data.labels import (
    addresses,
    cvat,
    delimited,
    excel,
    fiftyone,
    json_tables,
    label_studio,
    parquet_tables,
)
from fsljax.data.labels.cell_table import CellTable
from fsljax.data.labels.export import Export
from fsljax.data.labels.finder import Finder
from fsljax.data.layout import NONE, Layout


def read(path: epath.Path, finder: Finder, layout: Layout) -> CellTable | Export:
    """Reads a file by its suffix and its content. The images of an export are given by their local paths."""
    content = _read(path, finder, layout)
    if isinstance(content, CellTable):
        return content
    paths = addresses.local_paths([each.image for each in content.annotations], finder)
    pairs = zip(content.annotations, paths, strict=True)
    return dataclasses.replace(content, annotations=[dataclasses.replace(a, image=file) for a, file in pairs])


def _read(path: epath.Path, finder: Finder, layout: Layout) -> CellTable | Export:
    suffix = epath.Path(excel.file_and_sheet(str(path))[0]).suffix.lower()
    as_table = _asks_for_a_table(layout)
    if suffix == ".xml":
        return cvat.read_xml(path, finder)
    if suffix in excel.SUFFIXES:
        table = excel.read(path, finder, layout)
    else:
        check_download(path)
        if suffix in (".json", ".jsonl"):
            return _read_json(path, finder, layout, as_table)
        if suffix == ".txt" and not as_table and (export := cvat.read_list(path, finder, layout)):
            return export
        table = parquet_tables.read(path) if suffix == ".parquet" else delimited.read(path, finder, layout)
    return (
        table if as_table else label_studio.from_table(table, layout) or fiftyone.from_table(table) or table
    )


def _asks_for_a_table(layout: Layout) -> bool:
    """Returns whether an export is to be read as a plain table, because the flags speak of its columns."""
    return (
        layout.original_rules
        or layout.label_column == NONE
        or layout.label_column.isdecimal()
        or layout.image_column.isdecimal()
        or layout.split_column not in ("", NONE)
    )


def _read_json(path: epath.Path, finder: Finder, layout: Layout, as_table: bool) -> CellTable | Export:
    content = json_tables.load(path)
    if not as_table:
        try:
            export = label_studio.from_json(content, str(path), layout)
            export = export or fiftyone.from_json(content, str(path), finder)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} begins like a labelling tool's export, but an entry is not in that form ({error}). "
                "Export it again."
            ) from error
        if export:
            return export
    return json_tables.as_table(content, path, finder)
