"""COSOC, Figures 2a and 9 and Table 5: training on original, foreground or fused images, against
evaluation on original or foreground images. The data needs true boxes."""

from experiments.common.figures import accuracy_plot, compared, final_errors
from experiments.common.study import Argv, Scores, Study, flags, launch
from experiments.common.variants import TRAINING_SETS, VIEWS, trained_on


def main(argv: Argv = None) -> None:
    study = Study("foreground", flags(__doc__, recipes="cosine protonet"), argv)
    scores: Scores = {}
    pairs, groups = [], []
    for recipe in study.args.recipes:
        # The fused run comes first, so that missing boxes are found before anything trains.
        runs = {f"{recipe}: {name}": trained_on(study, recipe, name) for name in reversed(TRAINING_SETS)}
        groups.append(runs := dict(reversed(runs.items())))
        for name, run in runs.items():
            scores |= study.score(run, {f"{name} → {images}": view for images, view in VIEWS.items()})
        original, foreground, fused = runs
        pairs += [(f"{name} → foreground", f"{name} → original") for name in runs]
        for a, b in (foreground, original), (fused, original), (fused, foreground):
            pairs += [(f"{a} → {images}", f"{b} → {images}") for images in VIEWS]
    errors = final_errors({name: run for runs in groups for name, run in runs.items()})
    tables = compared(scores, pairs, "Accuracy in %, by training images → evaluation images")
    study.record(scores, pairs)
    study.write([*tables, errors], accuracy_plot(scores, groups))


if __name__ == "__main__":
    launch(main)
