"""Reads ground-truth bounding boxes from a `boxes.csv`."""

import dataclasses
import logging
import re

import numpy as np
from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import locate
from fsljax.core.text import path_key
from fsljax.data.dataset import ImageSet
from fsljax.data.labels import delimited
from fsljax.data.labels.cell_table import NumberedRow
from fsljax.data.labels.finder import Finder
from fsljax.data.layout import Layout
from fsljax.data.survey import survey
from fsljax.data.tree import Tree

logger = logging.getLogger(__name__)

BOXES_FILE = "boxes.csv"  # It lies at the root of a data set.
# The required columns, each with the other titles that are accepted for it.
COLUMNS = {
    "path": ("filepath", "imagepath", "filename", "file", "image"),
    "x0": ("xmin", "left"),
    "y0": ("ymin", "top"),
    "x1": ("xmax", "right"),
    "y1": ("ymax", "bottom"),
}


def with_boxes(images: ImageSet, csv_path: epath.PathLike) -> ImageSet:
    """Returns `images` with `boxes` filled from a CSV file.

    The file gives edges in pixels of the upright image, and the result is relative to the image's size.
    Several rows for one image are merged into the box that encloses them all.
    """
    rows = _rows(locate(csv_path), images)
    images = survey(images)
    sizes = np.tile(np.asarray(images.sizes), 2)
    indices = {path_key(name): index for index, name in enumerate(images.names)}
    boxes = np.full((len(images), 4), np.nan)
    overhanging = []
    for line, (name, *cells) in rows:
        index = indices.get(path_key(name))
        if index is None or not any(cells):  # Other splits' images are in the same file.
            continue
        where = f"{csv_path}, line {line}"
        box = _edges(cells, where) / sizes[index]
        if (box[:2] >= 1).any() or (box[2:] <= 0).any():
            raise UserError(f"{where}: the box lies outside {name}, which is {_size(sizes[index])}.")
        if box.max() > 1.1:
            overhanging.append(f"{where}: the box reaches far beyond {name}, {_size(sizes[index])}.")
        # `fmin` and `fmax` ignore the NaN of an image that has no box yet.
        boxes[index] = *np.fmin(boxes[index, :2], box[:2]), *np.fmax(boxes[index, 2:], box[2:])

    known = ~np.isnan(boxes[:, 0])
    if not known.any():
        raise UserError(f"{csv_path} has no box for these images. Paths must look like {images.names[0]}.")
    if (boxes * sizes)[known].max() <= 1:
        raise UserError(f"{csv_path} gives edges between 0 and 1. Give them in pixels.")
    if len(overhanging) > known.sum() / 4:
        raise UserError(f"{overhanging[0]} So do {len(overhanging)} in all. Are they for a larger copy?")
    if not known.all():
        missing = images.names[int(known.argmin())]
        logger.warning("%s has no box for %d images, such as %s.", csv_path, (~known).sum(), missing)
    return dataclasses.replace(images, boxes=boxes.clip(0, 1).astype(np.float32))


def _rows(path: epath.Path, images: ImageSet) -> list[NumberedRow]:
    """Returns the rows of the file, each with the cells of `COLUMNS` in that order."""
    table = delimited.read(path, Finder(Tree.of_images(path.parent, images.names)), Layout())
    places = [table.titled([title, *others]) for title, others in COLUMNS.items()]
    if not all(places):
        raise UserError(f"{path} needs a header with the columns {','.join(COLUMNS)}.")
    for line, cells in table.rows:
        if any(cells[len(table.titles) :]):
            raise UserError(
                f"{path}, line {line}: more cells than the header has. Quote cells with separators."
            )
    columns = [table.column(found[0]) for found in places]
    return [(line, cells) for (line, _), *cells in zip(table.rows, *columns, strict=True)]


def _edges(cells: list[str], where: str) -> np.ndarray:
    if unclear := [cell for cell in cells if re.fullmatch(r"[1-9]\d?,\d{3}", cell)]:
        raise UserError(f"{where}: the comma in {unclear[0]} is ambiguous. Write 1234 or 1.234.")
    try:
        edges = np.asarray_chkfinite([float(cell.replace(",", ".")) for cell in cells])
    except ValueError:
        raise UserError(f"{where}: the edges must be four numbers, not {cells}.") from None
    if (edges[:2] >= edges[2:]).any():
        raise UserError(f"{where}: a box needs x0 < x1 and y0 < y1 (edges, not sizes), but has {cells}.")
    return edges


def _size(size: np.ndarray) -> str:
    return f"{size[0]}×{size[1]} px"
