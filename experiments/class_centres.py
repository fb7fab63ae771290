"""TCPR, Figure 5: the cosines among the centres of the novel classes, before and after the transform.

The centroid is estimated from one task that holds every class, at the smallest shot."""

import numpy as np

from experiments.common.figures import panels, table
from experiments.common.study import Argv, Study, flags, launch
from fsljax.data.episodes import Sampler
from fsljax.learners.tcpr import default_k
from fsljax.methods import remove_projection, task_centroid


def main(argv: Argv = None) -> None:
    study = Study("class_centres", flags(__doc__, backbone=True), argv)
    (novel,), bank = study.features()
    x, classes = novel.vectors[:, 0], len(novel.classes)
    sampler = Sampler(novel.labels, novel.classes, classes, min(study.protocol.shots), novel.name)
    support = x[sampler.draw(np.random.default_rng(study.protocol.seed), 1).ravel()]
    centroid = task_centroid(support, bank.vectors[:, 0], k=default_k(len(bank.labels)))
    stages = {
        "before TCPR": x / np.linalg.norm(x, axis=1, keepdims=True),
        "after TCPR": remove_projection(x, centroid),
    }
    (figure, axes), lines = panels(2), []
    for panel, (name, unit) in zip(axes, stages.items(), strict=True):
        centres = np.stack([np.asarray(unit)[novel.labels == label].mean(0) for label in range(classes)])
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        shown = panel.imshow(cosines := centres @ centres.T, vmin=-1, vmax=1, cmap="RdBu_r")
        panel.set(title=name, xlabel="class", xticks=[], yticks=[])
        others = cosines[np.triu_indices(classes, 1)]
        lines.append([name, *(f"{value:.3f}" for value in (others.mean(), others.min(), others.max()))])
    figure.colorbar(shown, ax=axes, label="cosine")
    header = ["", "mean", "least", "greatest"]
    study.write([table("Cosines between the centres of two classes", header, lines)], figure, episodes=False)


if __name__ == "__main__":
    launch(main)
