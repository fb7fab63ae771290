"""Contact sheets of what COS and SOC look at, after Figures 6 and 7 of the COSOC paper."""

import io
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image, ImageDraw

from fsljax.core import storage
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.evaluation.compare import Outcome
from fsljax.features.embed import Embedder
from fsljax.features.extract import Extractor
from fsljax.features.views import random_boxes
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.methods.soc import match_crops, shared_features, soc_weights

_TILE, _GAP, _CAPTION = 112, 4, 16
Tile = tuple[Image.Image, str]


def cos_sheet(images: ImageSet, found: ForegroundBoxes, path: epath.PathLike, classes: int = 8) -> None:
    """Two images of each of the first classes: the original with its top box, then its best crops."""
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


def soc_sheet(source: Extractor, outcomes: Sequence[Outcome], seed: int) -> bytes | None:
    """Of the first episode: what each class's support shares, and the crop of a query that matches it first.

    SOC is shown on untransformed features.
    """
    socs = [outcome for outcome in outcomes if outcome.method.classifier.name == "soc"]
    if not (socs := [outcome for outcome in socs if outcome.method.views.name == "crops"]):
        return None
    outcome = max(socs, key=lambda outcome: outcome.episodes.shot)
    shot, views, soc = outcome.episodes.shot, outcome.method.views, outcome.method.classifier
    embed, rows = Embedder(source.backbone), []
    for indices in outcome.episodes.indices[0, :8, : shot + 3]:
        images = source.images.take(indices)
        seeds = np.column_stack([np.broadcast_to((seed, 0), (len(indices), 2)), indices])
        boxes = random_boxes(images, seeds, views["count"], views["flip"], views["min_area"])
        features = embed(images, boxes, views["size"])
        omega, picks = shared_features(features[:shot], search=soc["search"], reference=soc["reference"])
        weights = soc_weights(np.array([shot]), views["count"], alpha=soc["alpha"], beta=soc["beta"])
        matches = match_crops(omega[None], weights, features[shot:], beta=soc["beta"])
        chosen = [*np.asarray(picks)[0], *np.asarray(matches.query_crop)[:, 0]]
        shown = [i for i in range(len(indices)) if i < 5 or i >= shot]
        rows.append(
            [
                (_outlined(images.open(i), boxes[i, chosen[i]]), "support" if i < shot else "query")
                for i in shown
            ]
        )
    return _png(rows)


def _cut(image: Image.Image, box: Float[np.ndarray, "4"]) -> Image.Image:
    return Image.fromarray(crops.cut(image, [box], _TILE)[0])


def _outlined(image: Image.Image, box: Float[np.ndarray, "4"]) -> Image.Image:
    tile, corners = _cut(image, crops.WHOLE_IMAGE), np.sort(box.reshape(2, 2), axis=0) * (_TILE - 1)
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
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
