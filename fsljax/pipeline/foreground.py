"""The stage that finds the boxes for fusion sampling."""

import logging

import numpy as np
from etils import epath

from fsljax.config import Config, TrainConfig
from fsljax.core import preemption, sharding, storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.data import survey
from fsljax.data.batches import Fusion
from fsljax.data.benchmark import Benchmark
from fsljax.data.boxes import BOXES_FILE
from fsljax.data.dataset import ImageSet
from fsljax.features.saliency import saliency_boxes
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.foreground.fusion import box_overlap, fusion_from_cos, fusion_from_single
from fsljax.foreground.seek import cos_inputs, seek_foreground
from fsljax.models import Backbone
from fsljax.report import sheets
from fsljax.runs import Run, load_backbone

logger = logging.getLogger(__name__)

_SALIENCY_CHUNK = 256


def foreground_stage(
    config: Config, stage: TrainConfig, folder: Run, data: Benchmark, backbone: Backbone
) -> Fusion | None:
    if stage.foreground == "none":
        return None
    if stage.foreground == "boxes":
        return fusion_from_single(np.asarray(data.with_boxes("train").boxes), stage.foreground_share)
    images, file = data["train"], folder.folder / stage.foreground / "boxes.npz"
    if sharding.agree(storage.exists(file)):
        logger.info("%s: already done.", stage.foreground)
        made_from = {"data": survey.fingerprint(images)}
        if stage.foreground == "cos":
            made_from = cos_inputs(_scorer(config, backbone), images, config.cos, config.seed)
        return fusion_from(config, stage, ForegroundBoxes.load(file, made_from))
    if stage.foreground == "cos":
        logger.info("cos: %d crops of each of %d images.", config.cos.crops, len(images))
    found = search(config, stage, images, backbone, folder.cache)
    if sharding.is_leader():
        if stage.foreground == "cos":
            _show_cos(data, found, file.parent)
        found.save(file)
    return fusion_from(config, stage, found)


def searches(stage: TrainConfig) -> bool:
    return stage.foreground not in ("none", "boxes")


def search(
    config: Config, stage: TrainConfig, images: ImageSet, backbone: Backbone, cache: epath.Path | None = None
) -> ForegroundBoxes:
    """By COS or by a saliency detector."""
    if stage.foreground == "cos":
        return seek_foreground(_scorer(config, backbone), images, config.cos, config.seed, cache)
    boxes = np.empty((len(images), 4), np.float32)
    with progress(stage.foreground, len(images), "images") as advance:
        for rows in np.array_split(np.arange(len(images)), -(-len(images) // _SALIENCY_CHUNK)):
            preemption.stop_if_requested()
            boxes[rows] = saliency_boxes(images.take(rows), stage.foreground)
            advance(len(rows))
    made_from = {"data": survey.fingerprint(images)}
    return ForegroundBoxes(images.names, boxes[:, None], np.ones((len(boxes), 1)), made_from)


def _scorer(config: Config, backbone: Backbone) -> Backbone:
    return load_backbone(config.cos.backbone, backbone.config.image_size) if config.cos.backbone else backbone


def fusion_from(config: Config, stage: TrainConfig, found: ForegroundBoxes) -> Fusion:
    if stage.foreground == "cos":
        return fusion_from_cos(found, config.cos.enlarge)
    return fusion_from_single(found.boxes[:, 0], stage.foreground_share)


def true_boxes(data: Benchmark) -> ImageSet | None:
    """The training images with their true boxes, if the data has any. Training does not depend on them."""
    if data["train"].boxes is None and not storage.exists(storage.locate(data.dataset.path) / BOXES_FILE):
        return None
    try:
        return data.with_boxes("train")
    except UserError as error:
        logger.warning("%s So COS's boxes are not compared with the true ones.", error)
        return None


def _show_cos(data: Benchmark, found: ForegroundBoxes, folder: epath.Path) -> None:
    sheets.cos_sheet(data["train"], found, folder / "crops.png")
    if truth := true_boxes(data):
        overlap = box_overlap(truth, found)
        storage.write_json(folder / "overlap.json", overlap)
        logger.info("cos: IoU with the true box is %(top).3f; a random crop's is %(random).3f.", overlap)
