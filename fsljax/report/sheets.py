"""Draws contact sheets of the crops that COS and SOC choose, after Figures 6 and 7 of the COSOC paper."""

import io
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import Float, Int
from PIL import Image, ImageDraw

from fsljax.core import storage
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.foreground.boxes import ForegroundBoxes

_TILE, _GAP, _CAPTION = 112, 4, 16
Tile = tuple[Image.Image, str]


def cos_sheet(images: ImageSet, found: ForegroundBoxes, path: epath.PathLike, classes: int = 8) -> None:
    """Writes a PNG with a row for each of the first classes.

    A row shows two images, each with its top box outlined and followed by its best crops.
    """
    rows = []
    for label in range(min(classes, len(images.classes))):
        row: list[Tile] = []
        for index in np.flatnonzero(images.labels == label)[:2].tolist():
            image, boxes = images.open(index), found.boxes[index, :3]
            row.append((_outlined(image, boxes[0]), "original"))
            row += [
                (_cut(image, box), f"score {s:.2f}")
                for box, s in zip(boxes, found.scores[index], strict=False)
            ]
        rows.append(row)
    storage.write_bytes(path, _png(rows))


def matches_sheet(
    images: ImageSet,
    indices: Int[np.ndarray, "way image"],
    boxes: Float[np.ndarray, "way image 4"],
    shot: int,
) -> bytes:
    """Returns a PNG with a row for each class: up to five support images, then the queries.

    Each image has its matched box outlined. The first `shot` columns of `indices` are the support.
    """
    shown = [place for place in range(indices.shape[1]) if place < 5 or place >= shot]
    return _png(
        [
            [(_outlined(images.open(row[i]), own[i]), "support" if i < shot else "query") for i in shown]
            for row, own in zip(indices.tolist(), boxes, strict=True)
        ]
    )


def _cut(image: Image.Image, box: Float[np.ndarray, "4"]) -> Image.Image:
    return Image.fromarray(crops.cut(image, [box], _TILE)[0])


def _outlined(image: Image.Image, box: Float[np.ndarray, "4"]) -> Image.Image:
    tile = _cut(image, crops.WHOLE_IMAGE)
    corners = np.sort(box.reshape(2, 2), axis=0) * (_TILE - 1)
    for colour, width in ("black", 3), ("white", 2):
        ImageDraw.Draw(tile).rectangle(corners.ravel().tolist(), outline=colour, width=width)
    return tile


def _png(rows: Sequence[Sequence[Tile]]) -> bytes:
    across, down = _TILE + _GAP, _TILE + _CAPTION
    sheet = Image.new("RGB", (max(map(len, rows)) * across + _GAP, len(rows) * down + _GAP), "white")
    for y, row in enumerate(rows):
        for x, (tile, caption) in enumerate(row):
            sheet.paste(tile, (_GAP + x * across, _GAP + y * down))
            ImageDraw.Draw(sheet).text(
                (_GAP + x * across, _GAP + y * down + _TILE + 1), caption, fill="black"
            )
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
