"""TCPR, Figures 2 and 3: base and novel features by PCA, and one task before and after the transform.

The table measures what the pictures suggest, over many tasks at the smallest shot."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from experiments.common.figures import interval, panels, table
from experiments.common.study import Argv, Study, flags, launch
from fsljax.data.episodes import sample_episodes
from fsljax.learners.tcpr import default_k
from fsljax.methods import mean_centroid, remove_projection, task_centroid


def separation(x: Float[Array, "way image dim"]) -> tuple[Array, Array]:
    """The RMS distance between class centres, and its ratio to that from an image to its own centre."""
    centres = x.mean(1)
    gap = jnp.sqrt(2 * centres.var(0, ddof=1).sum())
    return gap, gap / jnp.sqrt(x.var(1).sum(-1).mean())


def plane(points: Float[np.ndarray, "point dim"]) -> Float[np.ndarray, "dim 2"]:
    return np.linalg.svd(points - points.mean(0), full_matrices=False)[2][:2].T


def main(argv: Argv = None) -> None:
    study = Study("pca", flags(__doc__, backbone=True), argv)
    (novel,), bank = study.features()
    unit, base = (
        f.vectors[:, 0] / np.linalg.norm(f.vectors[:, 0], axis=1, keepdims=True) for f in (novel, bank)
    )
    centres = np.stack([unit[novel.labels == label].mean(0) for label in range(len(novel.classes))])
    p, shot, k = study.protocol, min(study.protocol.shots), default_k(len(base))
    drawn = sample_episodes(
        novel.labels, novel.classes, way=p.way, shot=shot, queries=p.queries, count=p.episodes, seed=p.seed
    ).indices

    @jax.jit
    def measure(x: Float[Array, "way image dim"], own: Float[Array, "way dim"], base: Array) -> Array:
        support, true = x[:, :shot].reshape(-1, x.shape[-1]), mean_centroid(own.mean(0, keepdims=True))
        centroid = task_centroid(support, base, k=k)
        before = mean_centroid(support) @ true, *separation(x)
        return jnp.array([before, (centroid @ true, *separation(remove_projection(x, centroid)))])

    stored = jnp.asarray(base)
    values = np.stack([measure(unit[rows], centres[novel.labels[rows[:, 0]]], stored) for rows in drawn], -1)
    names = (
        "cosine with the true centroid: support mean, base neighbours",
        "distance between class centres: before, after",
        "the same over the spread within classes: before, after",
    )
    lines = [
        [name, interval(a, ".3f"), interval(b, ".3f"), interval(b - a, "+.3f")]
        for name, a, b in zip(names, *values, strict=True)
    ]
    skews = [[name, f"{np.linalg.norm(x.mean(0)):.3f}"] for name, x in (("base", base), ("novel", unit))]

    figure, (whole, *task) = panels(3)
    support, classes = unit[drawn[0, :2, :shot].ravel()], novel.labels[drawn[0, :2, 0]]
    centroid = np.asarray(task_centroid(support, base, k=k))
    near = np.argsort(-base @ support.mean(0))[:k]
    clouds = {"base": base, f"the task's {k:,} base neighbours": base[near], "novel": unit}
    clouds = {name: x[:: len(x) // 600 + 1] for name, x in clouds.items()}
    basis = plane(np.concatenate([clouds["base"], clouds["novel"]]))
    for name, x in clouds.items():
        whole.scatter(*(x @ basis).T, s=5, alpha=0.5, label=name)
    whole.scatter(*centroid @ basis, marker="*", s=150, color="black", label="estimated centroid")
    whole.legend(fontsize="small")
    rows = np.isin(novel.labels, classes)
    task[1].sharex(task[0])
    task[1].sharey(task[0])
    shown = {
        "two classes before TCPR": unit[rows],
        "after": np.asarray(remove_projection(unit[rows], centroid)),
    }
    for panel, (title, x) in zip(task, shown.items(), strict=True):
        colours = np.where(novel.labels[rows] == classes[0], "tab:red", "tab:blue")
        panel.scatter(*((x - x.mean(0)) @ plane(x)).T, s=8, c=colours)
        panel.set_title(title)
    tables = [table(f"At {shot}-shot, with k={k:,}", ["", "first", "second", "paired difference"], lines)]
    study.write([*tables, table("Skew", ["", "length of the mean unit feature"], skews)], figure)


if __name__ == "__main__":
    launch(main)
