"""TCPR, Figure 6: Grad-CAM of a query's cosine with its own class's prototype, before and after TCPR.

Taken at the smallest shot. If the data has true boxes, the table gives the share of each map inside them."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from experiments.common.figures import interval, panels, table
from experiments.common.study import Argv, Study, count, flags, launch
from fsljax.core.errors import UserError
from fsljax.data import crops
from fsljax.data.episodes import Sampler
from fsljax.features.files import is_feature_file
from fsljax.features.gradcam import grad_cam
from fsljax.learners.tcpr import default_k
from fsljax.methods import mean_centroid, remove_projection, task_centroid
from fsljax.models import Backbone


@nnx.jit
def maps(backbone: Backbone, pixels: Array, support: Float[Array, "way shot dim"], centroid: Array) -> Array:
    def score(feature: Array, own: Array) -> Array:
        return remove_projection(feature, centroid) @ mean_centroid(remove_projection(own, centroid))

    return grad_cam(backbone, pixels / 255, score, support)


def share_inside(cam: Float[np.ndarray, "n row column"], boxes: Float[np.ndarray, "n 4"]) -> np.ndarray:
    """A cell counts by how much of it the box covers. An empty map counts as a flat one."""
    across, down = (
        np.diff(np.clip(np.linspace(0, 1, cells + 1), boxes[:, [axis]], boxes[:, [axis + 2]])) * cells
        for axis, cells in enumerate(cam.shape[:0:-1])
    )
    return np.einsum("nrc,nr,nc->n", cam + 1e-9, down, across) / (cam + 1e-9).sum((1, 2))


def main(argv: Argv = None) -> None:
    parser = flags(__doc__, backbone=True)
    parser.add_argument("--tasks", type=count, default=100, help="of one query a class (default: 100)")
    study = Study("grad_cam", parser, argv)
    if is_feature_file(study.data):
        raise UserError(f"Grad-CAM needs images, and {study.data} holds features.")
    (novel,), bank = study.features()
    source = study.images(study.backbone("tcpr"), ["box" if study.has_boxes else "proto"]).source
    images, config, shot = source.images, source.backbone.config, min(study.protocol.shots)
    sampler = Sampler(novel.labels, novel.classes, study.protocol.way, shot + 1, novel.name)
    tasks = sampler.draw(np.random.default_rng(study.protocol.seed), study.args.tasks)
    views = crops.center_boxes(np.asarray(images.sizes), config.crop_fraction, config.squash)
    found = []
    for task in tasks:
        cut = [
            crops.cut(images.open(i), [views[i]], config.image_size, config.interpolation)
            for i in task[:, -1]
        ]
        pixels, support = np.concatenate(cut), novel.vectors[task[:, :shot], 0]
        centroid = task_centroid(np.concatenate(support), bank.vectors[:, 0], k=default_k(len(bank.labels)))
        # A zero centroid removes nothing.
        found.append(
            [maps(source.backbone, jnp.asarray(pixels), support, c) for c in (0 * centroid, centroid)]
        )
    before, after = np.concatenate(found, 1)

    measures = {
        "share of the view above half the peak": [(cam > 0.5).mean((1, 2)) for cam in (before, after)]
    }
    notes = []
    if images.boxes is not None:
        queries = tasks[..., -1].ravel()
        low, high = np.tile(views[queries, :2], 2), np.tile(views[queries, 2:], 2)
        boxes = np.clip((images.boxes[queries] - low) / (high - low), 0, 1)
        known = ~np.isnan(boxes[:, 0])
        measures["share of the map in the true box"] = [
            share_inside(cam, boxes)[known] for cam in (before, after)
        ]
        notes.append(f"A flat map would have {crops.area(boxes[known]).mean():.3f} in the true box.")
    lines = [
        [name, interval(a, ".3f"), interval(b, ".3f"), interval(b - a, "+.3f")]
        for name, (a, b) in measures.items()
    ]

    figure, axes = panels(len(pixels), 3, size=(2, 2))
    rows = {"query": None, "before TCPR": before[-len(pixels) :], "after TCPR": after[-len(pixels) :]}
    for row, (name, cams) in zip(axes.reshape(3, -1), rows.items(), strict=True):
        for i, panel in enumerate(row):
            panel.imshow(pixels[i], extent=(0, 1, 1, 0))
            if cams is not None:
                panel.imshow(
                    cams[i],
                    "inferno",
                    alpha=0.6,
                    vmin=0,
                    vmax=1,
                    extent=(0, 1, 1, 0),
                    interpolation="bilinear",
                )
            panel.set(xticks=[], yticks=[], ylabel="" if i else name)
    title, header = f"{len(before):,} queries at {shot}-shot", ["", "before", "after", "paired difference"]
    study.write([table(title, header, lines), *notes], figure, episodes=False)


if __name__ == "__main__":
    launch(main)
