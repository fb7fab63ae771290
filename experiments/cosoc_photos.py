"""COSOC, Tables 1, 2 and 5, from a pretrained backbone: what multi-cropping, SOC and COS each bring.

CC is the cosine classifier and PN the prototypical network. `+boxes` is fusion sampling with the true boxes,
the most that COS could find. The data needs them. Run each seed, and join them with `experiments.seeds`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from experiments.common.figures import accuracy_plot, compared, figure_table
from experiments.common.study import Argv, Scores, Study, flags, launch
from experiments.common.variants import UNTRAINED, trained_on, untrained
from experiments.saliency import within
from fsljax.core import storage
from fsljax.features.saliency import DETECTORS, saliency_boxes


def _run(recipe: str, changes: dict[str, str]) -> Callable[[Study], Path]:
    return lambda study: study.run(recipe, changes)


def _on(recipe: str, images: str) -> Callable[[Study], Path]:
    return lambda study: trained_on(study, recipe, images)


_IMAGES = {"": "original", "+boxes": "fused", "+boxes-only": "foreground"}
TRAININGS = {
    UNTRAINED: untrained,
    **{f"CC{suffix}": _on("cosine", images) for suffix, images in _IMAGES.items()},
    "CC+COS": _run("cosoc", {}),
    "CC+COS@reference": _run("cosoc", {"cos.reference": "true"}),
    **{f"CC+{name.upper()}": _run("cosine", {"train.foreground": name}) for name in DETECTORS},
    **{f"PN{suffix}": _on("protonet", images) for suffix, images in _IMAGES.items()},
}
METHODS = {"": "proto", ", multicrop": "multicrop", ", SOC": "soc", ", true box": "box"}
# The best of eleven settings on the birds that are trained on. The paper's SOC has seven crops and β = 0.8.
METHODS |= {", 14 crops": "crops:14+proto", ", tuned SOC": "crops:14+soc:beta=0.6"}
# For each SOC the whole gain, and then its parts, which add up to it.
PARTS = [
    pair
    for crops, soc in (("multicrop", "SOC"), ("14 crops", "tuned SOC"))
    for pair in (
        (f"CC+COS, {soc}", "CC"),
        (f"CC, {crops}", "CC"),
        (f"CC, {soc}", f"CC, {crops}"),
        (f"CC+COS, {soc}", f"CC, {soc}"),
    )
]


def main(argv: Argv = None) -> None:
    parser = flags(__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(TRAININGS), default=list(TRAININGS), metavar="NAME")
    about = "CC+COS is also evaluated on crops within these boxes (default: all)"
    finders = ["true", *DETECTORS]
    parser.add_argument("--within", nargs="*", choices=finders, default=finders, help=about)
    parser.set_defaults(preset="finetune")
    study = Study("cosoc_photos", parser, argv)
    scores: Scores = {}
    overlaps = {}
    for row in study.args.rows:
        target = study.images(run := TRAININGS[row](study), list(METHODS.values()))
        scores |= study.score(target, {row + suffix: method for suffix, method in METHODS.items()})
        if storage.exists(file := run / "cos" / "overlap.json"):
            overlap = storage.read_json(file)
            overlaps[row] = {"COS's top crop": overlap["top"], "a random crop": overlap["random"]}
        for name in study.args.within if row == "CC+COS" else ():
            images = target.source.images
            boxes = np.asarray(images.boxes) if name == "true" else saliency_boxes(images, name)
            scores |= study.score(within(target, boxes), {f"{row}, crops in the {name} box": "multicrop"})

    plain = {row: UNTRAINED if row in ("CC", "PN") else row[:2] for row in TRAININGS if row != UNTRAINED}
    pairs = PARTS + [
        (row + end, base + end) for row, base in plain.items() for end in ("", ", SOC", ", true box")
    ]
    pairs += [(f"CC+COS, crops in the {name} box", "CC+COS, multicrop") for name in finders]
    study.record(scores, pairs := list(dict.fromkeys(pairs)), overlaps)
    tables = [figure_table("IoU with the true box", overlaps)] if overlaps else []
    study.write([*compared(scores, pairs), *tables], accuracy_plot(scores))


if __name__ == "__main__":
    launch(main)
