"""The stage that finds the boxes for fusion sampling."""

import contextlib
import logging

import numpy as np
from jaxtyping import Float

from fsljax.config import Config, TrainConfig
from fsljax.core import preemption, sharding, storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.data import survey
from fsljax.data.batches import Fusion
from fsljax.data.benchmark import Benchmark
from fsljax.data.dataset import ImageSet
from fsljax.features.saliency import saliency_boxes
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.foreground.fusion import box_overlap, fusion_from_cos, fusion_from_single
from fsljax.foreground.seek import cos_inputs, seek_foreground
from fsljax.models import Backbone
from fsljax.report import sheets
from fsljax.runs import Run

logger = logging.getLogger(__name__)

_SALIENCY_CHUNK = 256


def foreground_stage(
    config: Config, stage: TrainConfig, folder: Run, data: Benchmark, backbone: Backbone
) -> Fusion | None:
    if stage.foreground == "none":
        return None
    if stage.foreground == "cos":
        return fusion_from_cos(_cos(config, folder, data, backbone), config.cos.enlarge)
    if stage.foreground == "boxes":
        return fusion_from_single(np.asarray(data.with_boxes("train").boxes), stage.foreground_share)
    return fusion_from_single(_salient(folder, data["train"], stage.foreground), stage.foreground_share)


def _cos(config: Config, folder: Run, data: Benchmark, backbone: Backbone) -> ForegroundBoxes:
    images, file = data["train"], folder.folder / "cos" / "boxes.npz"
    if sharding.agree(file.exists()):
        logger.info("cos: already done.")
        return ForegroundBoxes.load(file, cos_inputs(backbone, images, config.cos, config.seed))
    logger.info("cos: %d crops of each of %d images.", config.cos.crops, len(images))
    survey.warn_if_shrunk(images, backbone.config.image_size)
    found = seek_foreground(backbone, images, config.cos, config.seed, folder.cache)
    if sharding.is_leader():
        sheets.cos_sheet(images, found, file.with_name("crops.png"))
        with contextlib.suppress(UserError):  # True boxes are optional, and must not stop the run.
            overlap = box_overlap(data.with_boxes("train"), found)
            storage.write_json(file.with_name("overlap.json"), overlap)
            logger.info("cos: IoU with the true box is %(top).3f; a random crop's is %(random).3f.", overlap)
        found.save(file)
    return found


def _salient(folder: Run, images: ImageSet, detector: str) -> Float[np.ndarray, "image 4"]:
    file, made_from = folder.folder / detector / "boxes.npz", {"data": survey.fingerprint(images)}
    if sharding.agree(file.exists()):
        return ForegroundBoxes.load(file, made_from).boxes[:, 0]
    boxes = np.empty((len(images), 4), np.float32)
    with progress(detector, len(images), "images") as advance:
        for rows in np.array_split(np.arange(len(images)), -(-len(images) // _SALIENCY_CHUNK)):
            preemption.stop_if_requested()
            boxes[rows] = saliency_boxes(images.take(rows), detector)
            advance(len(rows))
    if sharding.is_leader():
        ForegroundBoxes(images.names, boxes[:, None], np.ones((len(boxes), 1)), made_from).save(file)
    return boxes
