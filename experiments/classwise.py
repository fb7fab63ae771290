"""COSOC, Table 4 and Figure 10: what each class gains from training on foregrounds or with Exemplar, against
the share of its images that is foreground. Taken at the largest shot. The data needs true boxes."""

from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy import stats

from experiments.common.figures import panels, table
from experiments.common.study import Argv, Study, flags, launch
from experiments.common.variants import exemplar, trained_on
from fsljax.data import crops
from fsljax.evaluation.compare import Outcome


def class_accuracies(outcome: Outcome, labels: np.ndarray) -> Float[np.ndarray, " classes"]:
    right = (outcome.predictions == outcome.episodes.query_labels).reshape(
        *outcome.episodes.indices.shape[:2], -1
    )
    classes, total = labels[outcome.episodes.indices[..., 0]].ravel(), labels.max() + 1
    with np.errstate(invalid="ignore"):  # A class that no episode drew is NaN.
        return 100 * np.bincount(classes, right.mean(-1).ravel(), total) / np.bincount(classes, None, total)


def main(argv: Argv = None) -> None:
    study = Study("classwise", flags(__doc__), argv)

    def by_class(backbone: Path) -> Float[np.ndarray, "2 classes"]:
        source = study.images(backbone, ["box"]).source
        outcomes = study.outcomes(source, ["center", "box"], shots=(max(study.protocol.shots),))
        return np.stack([class_accuracies(outcome, source.labels) for outcome in outcomes])

    on_foreground = by_class(run := trained_on(study, "cosine", "foreground"))
    on_original = by_class(trained_on(study, "cosine", "original"))
    gains = {
        "foreground training → original": (on_foreground - on_original)[0],
        "foreground training → foreground": (on_foreground - on_original)[1],
        "Exemplar → foreground": (by_class(exemplar(study)) - on_original)[1],
    }
    source = study.images(run, ["box"]).source
    areas = crops.area(np.asarray(source.images.boxes))
    share = np.array([np.nanmean(areas[source.labels == label]) for label in range(len(source.classes))])

    lines = [
        [source.classes[c], f"{share[c]:.2f}", *(f"{gain[c]:+z.2f}" for gain in gains.values())]
        for c in np.argsort(-share)
    ]
    series, (_, second, third) = gains | {"foreground share": share}, gains
    correlations = [
        [f"{a} with {b}", *map("{:.2f}".format, stats.spearmanr(series[a], series[b], nan_policy="omit"))]
        for a, b in [*((name, "foreground share") for name in gains), (second, third)]
    ]
    figure, axes = panels(3)
    for panel, (name, gain) in zip(axes, gains.items(), strict=True):
        panel.scatter(share, gain)
        panel.set(title=name, xlabel="the class's foreground share", ylabel="gain (points)")
    title = "Points gained over the cosine classifier trained on original images"
    tables = [table(title, ["class", "foreground share", *gains], lines)]
    study.write([*tables, table("Rank correlation over classes", ["", "ρ", "p"], correlations)], figure)


if __name__ == "__main__":
    launch(main)
