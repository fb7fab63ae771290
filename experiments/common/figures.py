"""The studies' Markdown tables, and the plots that several of them draw."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.common.study import Scores
from fsljax.core import storage
from fsljax.core.columns import markdown_table
from fsljax.evaluation import mean_and_interval
from fsljax.training.logs import read_metrics

Pairs = Iterable[tuple[str, str]]


def interval(values: Float[np.ndarray, " sample"], form: str = ".2f") -> str:
    mean, half = mean_and_interval(values)
    return f"{mean:{form.replace('.', 'z.')}} ± {half:{form.lstrip('+')}}"


def table(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    head, *body = [[cell.replace("|", r"\|") for cell in line] for line in (header, *lines)]
    return f"## {title}\n\n{markdown_table(head, body)}"


def compared(scores: Scores, pairs: Pairs, title: str = "Accuracy in %") -> list[str]:
    """Each row's accuracy, and each pair's difference on the same episodes."""
    shots = list(next(iter(scores.values())))
    header = ["", *(f"{shot}-shot" for shot in shots)]
    rows = [[row, *map(interval, cells.values())] for row, cells in scores.items()]
    scored = [(a, b) for a, b in pairs if a in scores and b in scores]
    gains = [
        [f"{a} vs {b}", *(interval(scores[a][s] - scores[b][s], "+.2f") for s in shots)] for a, b in scored
    ]
    return [table(title, header, rows), table("Paired differences", header, gains)]


def figure_table(title: str, figures: Mapping[str, Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for cells in figures.values() for name in cells))
    spelled = {
        row: {n: f"{x:.3f}" if isinstance(x, float) else x for n, x in c.items()}
        for row, c in figures.items()
    }
    return table(title, ["", *names], [[row, *(c.get(n, "") for n in names)] for row, c in spelled.items()])


def panels(columns: int, rows: int = 1, size: tuple[float, float] = (4.6, 3.6)) -> tuple[Figure, Any]:
    figure = Figure((columns * size[0], rows * size[1]), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).ravel()


def dots(axes: Axes, rows: Mapping[str, Sequence[Any]], series: Sequence[str], label: str) -> None:
    """A line of the plot for each row, with the mean and interval of each of its arrays."""
    for column, name in enumerate(series):
        means, halves = zip(*(mean_and_interval(cells[column]) for cells in rows.values()), strict=True)
        axes.errorbar(means, range(len(rows)), xerr=halves, fmt="o", label=name)
    axes.set_yticks(range(len(rows)), list(rows), parse_math=False)
    axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    axes.grid(alpha=0.3)
    axes.legend()


def accuracy_plot(scores: Scores, runs: Sequence[Mapping[str, Path]] = ()) -> Figure:
    """The accuracies, and below them the learning curves of each group of runs."""
    heights = [1 + 0.25 * len(scores), *[3.0] * len(runs)]
    figure = Figure((9, sum(heights)), layout="constrained")
    top, *below = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).ravel()
    shots = [f"{shot}-shot" for shot in next(iter(scores.values()))]
    dots(top.subplots(), {row: list(cells.values()) for row, cells in scores.items()}, shots, "accuracy (%)")
    for part, group in zip(below, runs, strict=True):
        for axes, (kind, metric) in zip(part.subplots(1, 2), _ERRORS.items(), strict=True):
            for name, run in group.items():
                axes.plot(*_errors(run, metric), marker=".", label=name)
            axes.set(xlabel="step", ylabel=f"{kind} error (%)")
            axes.legend()
    return figure


def final_errors(runs: Mapping[str, Path]) -> str:
    def last(run: Path, metric: str) -> str:
        errors = _errors(run, metric)[1]
        return f"{errors[-1]:.1f}" if len(errors) else ""

    lines = [[name, *(last(run, metric) for metric in _ERRORS.values())] for name, run in runs.items()]
    return table("Error in % at the end of the curves", ["", *_ERRORS], lines)


_ERRORS = {"training": "accuracy", "validation": "validation_accuracy"}


def _errors(run: Path, metric: str) -> Float[np.ndarray, "2 point"]:
    lines = [
        line for line in read_metrics(storage.locate(run)) if line["stage"] == "train" and metric in line
    ]
    points = np.array([(line["step"], 100 - line[metric]) for line in lines]).reshape(-1, 2)
    if metric == "accuracy":  # That of one batch is noisy, so neighbours are averaged.
        points = np.array([part.mean(0) for part in np.array_split(points, min(len(points), 10))])
    return points.T
