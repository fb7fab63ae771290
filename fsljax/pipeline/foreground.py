"""The stage that finds the object in each training image, before a training stage that samples from it.

The boxes come from COS, from a saliency detector, or from the data's true boxes. `Cos` and `Saliency` have
the same four methods:

- `inputs` describes what the boxes depend on, so that stale stored boxes are refused.
- `search` finds the boxes.
- `fusion` turns them into the boxes and probabilities of fusion sampling (`fsljax.data.batches.Fusion`).
- `show` writes files with which a person can judge them.
"""

import dataclasses
import logging
from typing import Any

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
from fsljax.features.saliency import DETECTORS, saliency_boxes
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.foreground.fusion import box_overlap, fusion_from_cos, fusion_from_single
from fsljax.foreground.seek import cos_inputs, seek_foreground
from fsljax.models import Backbone
from fsljax.models.precision import computing_in, training_dtype
from fsljax.report import sheets
from fsljax.runs import Run, load_backbone

logger = logging.getLogger(__name__)

_SALIENCY_CHUNK = 256  # The most images that are searched between two checks for a request to stop.


@dataclasses.dataclass
class Saliency:
    """Finds one box in each image, with the saliency detector that the stage names."""

    config: Config
    stage: TrainConfig
    backbone: Backbone

    def inputs(self, images: ImageSet) -> dict[str, Any]:
        return {"data": survey.fingerprint(images)}

    def search(self, images: ImageSet, cache: epath.Path | None = None) -> ForegroundBoxes:
        boxes = np.empty((len(images), 4), np.float32)
        with progress(self.stage.foreground, len(images), "images") as advance:
            for rows in np.array_split(np.arange(len(images)), -(-len(images) // _SALIENCY_CHUNK)):
                preemption.stop_if_requested()
                boxes[rows] = saliency_boxes(images.take(rows), self.stage.foreground)
                advance(len(rows))
        return ForegroundBoxes(
            names=images.names,
            boxes=boxes[:, None],
            scores=np.ones((len(boxes), 1)),
            made_from=self.inputs(images),
        )

    def fusion(self, found: ForegroundBoxes) -> Fusion:
        return fusion_from_single(found.boxes[:, 0], self.stage.foreground_share)

    def show(self, data: Benchmark, found: ForegroundBoxes, folder: epath.Path) -> None:
        pass


class Cos:
    """Finds the best crops of each image with COS.

    The crops are embedded by the backbone in `cos.backbone`, or else by the run's backbone as it is so far.
    """

    def __init__(self, config: Config, stage: TrainConfig, backbone: Backbone):
        self.cos, self.seed = config.cos, config.seed
        size = backbone.config.image_size
        scorer = load_backbone(self.cos.backbone, size) if self.cos.backbone else backbone
        self.scorer = computing_in(training_dtype(config.precision, scorer), scorer)

    def inputs(self, images: ImageSet) -> dict[str, Any]:
        return cos_inputs(self.scorer, images, self.cos, self.seed)

    def search(self, images: ImageSet, cache: epath.Path | None = None) -> ForegroundBoxes:
        return seek_foreground(self.scorer, images, self.cos, self.seed, cache)

    def fusion(self, found: ForegroundBoxes) -> Fusion:
        return fusion_from_cos(found, self.cos.enlarge)

    def show(self, data: Benchmark, found: ForegroundBoxes, folder: epath.Path) -> None:
        sheets.cos_sheet(data["train"], found, folder / "crops.png")
        if truth := true_boxes(data):
            overlap = box_overlap(truth, found)
            storage.write_json(folder / "overlap.json", overlap)
            logger.info("cos: IoU with the true box is %(top).3f; a random crop's is %(random).3f.", overlap)


FINDERS: dict[str, type[Cos | Saliency]] = {"cos": Cos, **dict.fromkeys(DETECTORS, Saliency)}


def foreground_stage(
    config: Config, stage: TrainConfig, folder: Run, data: Benchmark, backbone: Backbone
) -> Fusion | None:
    """Returns the boxes and probabilities of the stage's fusion sampling, or None if it does not use any.

    Boxes that have to be searched for are stored in the run's folder, and a resumed run reads them from
    there.
    """
    if stage.foreground == "none":
        return None
    if stage.foreground not in FINDERS:  # It is "boxes", which come with the data.
        return fusion_from_single(np.asarray(data.with_boxes("train").boxes), stage.foreground_share)
    finder = FINDERS[stage.foreground](config, stage, backbone)
    images = data["train"]
    file = folder.folder / stage.foreground / "boxes.npz"
    if sharding.broadcast_from_leader(storage.exists(file)):
        logger.info("%s: already done.", stage.foreground)
        return finder.fusion(ForegroundBoxes.load(file, finder.inputs(images)))
    logger.info("%s: looking for the object in %d images.", stage.foreground, len(images))
    found = finder.search(images, folder.cache)
    if sharding.is_leader():
        finder.show(data, found, file.parent)
        found.save(file)
    return finder.fusion(found)


def true_boxes(data: Benchmark) -> ImageSet | None:
    """Returns the training images with their true boxes, or None if the data has no usable ones.

    These boxes only serve to measure COS's, so a broken file gives a warning and does not stop the run.
    """
    if data["train"].boxes is None and not storage.exists(storage.locate(data.dataset.path) / BOXES_FILE):
        return None
    try:
        return data.with_boxes("train")
    except UserError as error:
        logger.warning("%s So COS's boxes are not compared with the true ones.", error)
        return None
