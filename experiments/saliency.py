"""COSOC, Table 2: saliency detectors in place of COS in training, and of SOC in evaluation.

As in the paper, every model trains from scratch, and a box is evaluated by the mean of crops within it."""

import dataclasses

import numpy as np
from jaxtyping import Float

from experiments.common.figures import accuracy_plot, compared, interval, table
from experiments.common.study import Argv, Study, flags, launch
from experiments.common.variants import cos_from_scratch
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.data.survey import survey
from fsljax.evaluation.sets import EvalSet
from fsljax.features.extract import Extractor
from fsljax.features.saliency import DETECTORS, saliency_boxes


@dataclasses.dataclass(frozen=True)
class Cropped:
    """Records of what lies in each image's box. An image whose box is NaN stays whole."""

    images: ImageSet
    boxes: Float[np.ndarray, "image 4"]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> np.ndarray:
        image = self.images.open(index)
        box = np.where(np.isnan(self.boxes[index]), crops.WHOLE_IMAGE, self.boxes[index]) * (image.size * 2)
        return np.asarray(image.crop((*np.floor(box[:2]), *np.ceil(box[2:]))))


def within(target: EvalSet[Extractor], boxes: Float[np.ndarray, "image 4"]) -> EvalSet[Extractor]:
    source, images = target.source, target.source.images
    inside = survey(ImageSet(images.names, images.labels, images.classes, Cropped(images, boxes)))
    # Two crops may be alike, and the episodes must stay those of the whole images.
    inside = dataclasses.replace(inside, digests=images.digests)
    return dataclasses.replace(target, source=dataclasses.replace(source, images=inside))


def main(argv: Argv = None) -> None:
    parser = flags(__doc__)
    parser.add_argument("--detectors", nargs="+", choices=list(DETECTORS), default=list(DETECTORS))
    study = Study("saliency", parser, argv)
    detectors, cos = study.args.detectors, cos_from_scratch(study)
    runs = {f"CC+{name.upper()}": study.run("cosine", {"train.foreground": name}) for name in detectors}
    trained = study.score(study.run("cosine"), {"CC": "proto"})
    for name, run in (runs | {"CC+COS": cos}).items():
        trained |= study.score(run, {name: "proto"})
    pairs = [(name, "CC") for name in [*runs, "CC+COS"]] + [("CC+COS", name) for name in runs]
    tables = compared(trained, pairs, "Used in training: accuracy in %")

    target = study.images(cos, ["box" if study.has_boxes else "proto"])
    images, viewed = target.source.images, study.score(target, {"COS": "multicrop", "COSOC": "soc"})
    found = {f"COS+{name.upper()}": saliency_boxes(images, name) for name in detectors}
    for name, boxes in (found | ({} if images.boxes is None else {"COS+true box": images.boxes})).items():
        viewed |= study.score(within(target, boxes), {name: "multicrop"})
    pairs = [(name, "COS") for name in viewed if name != "COS"] + [("COSOC", name) for name in found]
    tables += compared(viewed, pairs, "Used in evaluation: accuracy in %")
    if images.boxes is not None:
        known = ~np.isnan(images.boxes[:, 0])
        lines = [
            [name, interval(crops.iou(boxes, images.boxes)[known], ".3f")] for name, boxes in found.items()
        ]
        tables.append(table("Overlap with the true box", ["", "IoU"], lines))
    study.write(tables, accuracy_plot(trained | viewed))


if __name__ == "__main__":
    launch(main)
