"""Plots learning curves, of one run or of several in the same axes."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.report import page

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Log = Sequence[dict[str, Any]]  # The lines of one run's `metrics.jsonl`.
Logs = Mapping[str, Sequence[Log]]  # The logs of each recipe's seeds, by the recipe's name.

STAGES = "pretrain", "train"
_TITLES = {
    "loss": "Training loss",
    "accuracy": "Training accuracy (%)",
    "validation_accuracy": "Validation accuracy (%)",
}
_MAKER = "fsljax learning curves"  # A file that holds this text may be replaced.
_METADATA: dict[str, dict[str, str | None]] = {
    "pdf": {"Creator": _MAKER, "CreationDate": None},
    "png": {"Software": _MAKER},
    "svg": {"Creator": _MAKER, "Date": None},
}
_COLOURS, _LINE_STYLES = 10, ["-", "--", ":", "-."]


def as_images(logs: Logs, stage: str) -> Iterator[page.Html]:
    """Yields an image for each metric of a stage, so that the plots stack on a narrow screen."""
    from matplotlib.figure import Figure

    for metric in _logged(logs, stage):
        figure = Figure(figsize=(3.7, 2.6))
        # Fixed margins take half the time of an automatic layout, which draws the figure twice.
        _plot(figure.add_axes((0.15, 0.17, 0.8, 0.72)), logs, stage, metric)
        yield page.image(_encoded(figure, "svg"), f"{_TITLES[metric]} of the {stage} stage", "image/svg+xml")


def comparison(logs: Logs, form: str) -> bytes | None:
    """Returns a figure with a row of plots for each stage, or None if nothing has been logged.

    Each recipe has a colour, and each of its seeds a line. `form` is "pdf", "png" or "svg".
    """
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    panels = {stage: metrics for stage in STAGES if (metrics := _logged(logs, stage))}
    if not panels:
        return None
    metrics = [metric for metric in _TITLES if any(metric in own for own in panels.values())]
    names = [f"{name} ({len(own)} seeds)" if len(own) > 1 else name for name, own in logs.items()]
    longest = 0.6 + 0.08 * max(map(len, names))  # In inches, as the figure's size is.
    width = max(3.2 * len(metrics), longest)
    across = min(int(width / longest), len(names))
    height = 2.5 * len(panels) + 0.22 * math.ceil(len(names) / across) + 0.1
    figure = Figure(figsize=(width, height), layout="constrained")
    for row, stage in zip(figure.subplots(len(panels), len(metrics), squeeze=False), panels, strict=True):
        for axes, metric in zip(row, metrics, strict=True):
            if metric in panels[stage]:
                _plot(axes, logs, stage, metric)
                axes.set_xlabel(f"{stage} step" if len(panels) > 1 else "step")
            else:
                axes.set_axis_off()
    handles = [Line2D([], [], **_style(index)) for index in range(len(names))]
    legend = figure.legend(
        handles, [""] * len(names), loc="outside lower center", ncols=across, frameon=False
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)  # Set like this, a `$` or a leading `_` stays text.
    return _encoded(figure, form)


def format_of(output: epath.PathLike) -> str:
    """Returns the format that a figure's file name asks for, after checking that it may be written."""
    file = storage.locate(output)
    form = file.suffix.lower().removeprefix(".")
    if form not in _METADATA:
        raise UserError(f"The name for --curves must end in .pdf, .png or .svg, unlike {output}.")
    if storage.is_dir(file) or not storage.exists(file) or _MAKER.encode() not in storage.read_bytes(file):
        storage.check_replaceable(output)
    return form


def _logged(logs: Logs, stage: str) -> list[str]:
    """Returns the metrics that any run has logged in this stage."""
    names = {name for own in logs.values() for log in own for x in log if x["stage"] == stage for name in x}
    return [metric for metric in _TITLES if metric in names]


def _plot(axes: "Axes", logs: Logs, stage: str, metric: str) -> None:
    from matplotlib.ticker import MaxNLocator

    last = 1
    for index, own in enumerate(logs.values()):
        for log in own:
            lines = [line for line in log if line["stage"] == stage]
            last = max([last, *(line["step"] for line in lines)])
            if points := [(line["step"], line[metric]) for line in lines if metric in line]:
                steps, values = zip(*points, strict=True)
                marker = "o" if len(points) < 15 else ""
                alpha = 1 if len(own) == 1 else 0.7
                axes.plot(steps, values, marker=marker, markersize=3, alpha=alpha, **_style(index))
    axes.set(xlabel="step", xlim=(0, 1.03 * last))
    axes.set_title(_TITLES[metric], y=1)  # A given position spares measuring all of the ticks again.
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _style(index: int) -> dict[str, Any]:
    rounds, colour = divmod(index, _COLOURS)
    return {"color": f"C{colour}", "linestyle": _LINE_STYLES[rounds % len(_LINE_STYLES)], "linewidth": 1.2}


def _encoded(figure: "Figure", form: str) -> bytes:
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many conferences refuse the default Type 3 fonts.
        figure.savefig(buffer, format=form, metadata=_METADATA[form], dpi=200)
    return buffer.getvalue()
