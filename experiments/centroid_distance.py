"""TCPR, Figures 1b and 4: accuracy against the support's distance to the task centroid, in two-way tasks.

Real features are taken at 1-shot, for several pairs of classes, with and without TCPR. The Gaussians have
unit variance and means (±a, 0), and are classified by the nearest prototype."""

import numpy as np
from jaxtyping import Float
from scipy import special

from experiments.common.figures import interval, panels, table
from experiments.common.study import Argv, Study, count, flags, launch
from fsljax.data.episodes import Episodes, Sampler
from fsljax.evaluation import evaluate, parse_method
from fsljax.evaluation.runner import accuracies
from fsljax.methods import mean_centroid

Tasks = Float[np.ndarray, "pair task"]
BINS = 5


def gaussian_tasks(a: float, shot: int, tasks: int, rng: np.random.Generator) -> tuple[Tasks, Tasks]:
    """Each task's mean distance from a prototype to the origin, and its exact accuracy."""
    means = np.array([[-a, 0], [a, 0]])
    prototypes = means + rng.normal(size=(tasks, 2, 2)) / np.sqrt(shot)
    normal = prototypes[:, 1] - prototypes[:, 0]
    normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    margins = ((means - prototypes.mean(1, keepdims=True)) * normal[:, None]).sum(-1) * [-1, 1]
    return np.linalg.norm(prototypes, axis=-1).mean(1)[None], 100 * special.ndtr(margins).mean(1)[None]


def binned(distance: Tasks, values: Tasks) -> Float[np.ndarray, "pair bin task"]:
    """Equal bins within each pair, nearest first. Pairs differ in difficulty, so they are not mixed."""
    return np.take_along_axis(values, distance.argsort(1), 1).reshape(len(values), BINS, -1)


def main(argv: Argv = None) -> None:
    parser = flags(__doc__, backbone=True)
    parser.add_argument("--pairs", type=count, default=10, help="pairs of classes (default: 10)")
    parser.add_argument("--tasks", type=count, default=10_000, help="for each curve (default: 10,000)")
    study = Study("centroid_distance", parser, argv)
    (novel,), bank = study.features()
    rng, pairs = np.random.default_rng(study.protocol.seed), study.args.pairs
    each, images = BINS * max(study.args.tasks // (BINS * pairs), 2), 1 + study.protocol.queries
    unit = novel.vectors[:, 0] / np.linalg.norm(novel.vectors[:, 0], axis=1, keepdims=True)
    indices, distances = [], []
    for pair in novel.labels[
        Sampler(novel.labels, novel.classes, 2, images, novel.name).draw(rng, pairs)[..., 0]
    ]:
        rows = np.flatnonzero(np.isin(novel.labels, pair))
        sampler = Sampler((novel.labels[rows] == pair[1]).astype(int), ["", ""], 2, images, novel.name)
        indices.append(rows[sampler.draw(rng, each)].astype(np.int32))
        centroid = np.asarray(mean_centroid(np.stack([unit[novel.labels == c].mean(0) for c in pair])))
        distances.append(np.linalg.norm(unit[indices[-1][..., 0]] - centroid, axis=-1).mean(1))
    episodes, distance = Episodes.of(np.concatenate(indices), 1), np.stack(distances)
    before, after = (
        accuracies(evaluate(parse_method(method), novel, episodes, bank), episodes).reshape(pairs, each)
        for method in ("proto", "tcpr+proto")
    )
    groups = {
        novel.name: {"before TCPR": (distance, before), "after TCPR": (distance, after)},
        "Gaussians, a=1": {f"{k}-shot": gaussian_tasks(1, k, pairs * each, rng) for k in (1, 3, 5, 10)},
        "Gaussians, 1-shot": {f"a={a}": gaussian_tasks(a, 1, pairs * each, rng) for a in (0.5, 1, 2, 3)},
    }

    (figure, axes), tables = panels(3, 2), []
    header = ["", "nearest fifth", "2nd", "3rd", "4th", "farthest fifth"]
    for top, bottom, (title, curves) in zip(axes[:3], axes[3:], groups.items(), strict=True):
        lines = []
        for name, (x, y) in curves.items():
            centres, bins = binned(x, x).mean((0, 2)), binned(x, y)
            mean, spread = bins.mean((0, 2)), bins.std(2, ddof=1).mean(0)
            top.plot(centres, mean, marker="o", label=name)
            bottom.plot(centres, spread, marker="o")
            lines.append([name, *map("{:.1f} ({:.1f})".format, mean, spread)])
        top.set(title=title, ylabel="mean accuracy (%)")
        bottom.set(xlabel="distance to the task centroid", ylabel="standard deviation")
        top.legend()
        tables.append(table(f"{title}: accuracy in % (standard deviation)", header, lines))
    gains = [interval(gain.ravel(), "+.2f") for gain in binned(distance, after - before).swapaxes(0, 1)]
    title = f"Paired differences: {pairs} pairs of classes, {each:,} tasks each"
    study.write([*tables, table(title, header, [["after vs before", *gains]])], figure, episodes=False)


if __name__ == "__main__":
    launch(main)
