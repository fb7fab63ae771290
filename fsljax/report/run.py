"""Writes a run's report as one HTML page, from the run's folder but without its images or checkpoints."""

import fnmatch
import io
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from fsljax.config import Config
from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.evaluation import results
from fsljax.report import page
from fsljax.report.confusions import by_class
from fsljax.report.page import Html, tag
from fsljax.runs import Run
from fsljax.training.logs import read_metrics

logger = logging.getLogger(__name__)

_CURVES = {
    "loss": "Training loss",
    "accuracy": "Training accuracy (%)",
    "validation_accuracy": "Validation accuracy (%)",
}


def write_report(workdir: epath.PathLike, output: epath.PathLike | None = None) -> epath.Path:
    """Writes the page, by default as `report.html` in the run, and returns its path."""
    run = Run(workdir)
    if not run.exists():
        raise UserError(f"There is no run in {run.folder}. Give the --workdir of `fsljax run`.")
    file = storage.locate(output or run.folder / "report.html")
    if file.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"A report's name must end in .html, unlike {output}.")
    page.check_replaceable(file)
    config = run.config()
    sections = [_summary(run, config), _training(run, config)]
    # epath's glob would take brackets in the folder's own name for a pattern.
    stored = [run.folder / name for name in fnmatch.filter(storage.entries(run.folder)[1], "results*.json")]
    # By length first, so that results-2 follows results and precedes results-10.
    stored.sort(key=lambda path: (len(path.name), path.name))
    sections += [*map(_results, stored), _cos(run.folder / "cos")]
    page.write_page(file, f"Run {run.folder.name}", *map(_readable_part, sections))
    return file


def _readable_part(section: Iterator[Html]) -> Html:
    """Renders a section up to its first UserError, so that a damaged file does not cost the whole page."""
    parts = []
    try:
        for part in section:
            parts.append(part)
    except UserError as error:
        logger.warning("Left out of the report: %s", error)
        parts.append(tag("p", tag("strong", "Left out: "), error))
    return page.join(parts)


def _summary(run: Run, config: Config) -> Iterator[Html]:
    data, backbone = run.data(), config.backbone
    if data.get("synthetic"):
        yield tag("p", tag("strong", "The data is synthetic."), " These figures say nothing about photos.")
    if not config.data.path:
        yield tag("p", "This run holds imported weights, and trained nothing.")
    elif not storage.exists(run.folder / "results.json"):
        yield tag("p", tag("strong", "This run is unfinished:"), " it has no results.json yet.")
    recipe = f"{config.name}:{config.preset}" if config.preset else config.name
    rows = [
        ("config", f"{recipe}, seed {config.seed}"),
        ("backbone", f"{config.init or backbone.name} at {backbone.image_size} px"),
        ("data", data["path"] or "none"),
    ]
    for name, split in data["splits"].items():
        rows.append((f"{name} split", f"{len(split['classes']):,} classes, {split['images']:,} images"))
    for name, stage in config.stages().items():
        length = f"{stage.steps:,} steps" if stage.steps else f"{stage.epochs:g} epochs"
        boxes = "" if stage.foreground == "none" else f", foreground from {stage.foreground}"
        rows.append((f"{name} stage", f"{stage.objective.name}, {length}, batch {stage.batch_size}{boxes}"))
    yield page.table(["setting", "value"], rows)
    yield _folded("Every setting", settings.to_dict(config))


def _training(run: Run, config: Config) -> Iterator[Html]:
    try:
        metrics = read_metrics(run.folder)
    except ValueError as error:
        raise UserError(f"{run.folder / 'metrics.jsonl'} is damaged: {error}.") from error
    for name, stage in config.stages().items():
        yield tag("h2", f"Stage {name}: {stage.objective.name}")
        lines = [line for line in metrics if line["stage"] == name]
        if not lines:
            yield tag("p", "Nothing has been logged yet.")
            continue
        steps = stage.length(run.data()["splits"]["train"]["images"])
        text = f"Logged up to step {lines[-1]['step']:,} of {steps:,}."
        if checks := [line for line in lines if "validation_accuracy" in line]:
            best = max(checks, key=lambda line: line["validation_accuracy"])
            text += (
                f" Validation ({stage.validation.method}, {stage.validation.shot}-shot) was best at step "
                f"{best['step']:,}, with {best['validation_accuracy']:.2f}%."
            )
        yield tag("p", text)
        for metric, title in _CURVES.items():  # One image each, so that they stack on a narrow screen.
            if any(metric in line for line in lines):
                yield page.image(_curve(lines, metric), f"{title} of the {name} stage", "image/svg+xml")


def _curve(lines: Sequence[dict[str, Any]], name: str) -> bytes:
    """Plots the metric `name` against the step, and returns the plot as SVG."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(3.7, 2.6), layout="constrained")
    axes = figure.subplots()
    steps, values = zip(*((line["step"], line[name]) for line in lines if name in line), strict=True)
    axes.plot(steps, values, marker="o" if len(steps) < 40 else "", markersize=4, linewidth=1.2)
    axes.set(title=_CURVES[name], xlabel="step", xlim=(0, 1.03 * lines[-1]["step"]))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _results(file: epath.Path) -> Iterator[Html]:
    yield tag("h2", f"Results: {file.name}")
    content = storage.read_json(file)
    rows = content.get("results")
    if not rows:
        raise UserError(f"{file} holds no results.")
    yield tag("p", results.table(rows).partition("\n\n")[0])  # The caption that the terminal shows.
    several = len({row.get("data") for row in rows}) > 1
    paired = any("paired" in row for row in rows)
    header = ["method", "shot", "accuracy"]
    if several:
        header.insert(0, "data")
    if paired:
        header.append("paired difference")
    cells = ([row.get("data"), *_cells(row)] if several else _cells(row) for row in _by_shot(rows))
    yield page.table(header, (line[: len(header)] for line in cells))
    if paired:
        note = "Differences are over the same episodes, and bold where their interval leaves out zero."
        yield tag("p", note, " The intervals cover the draw of episodes, not of images or training seeds.")
    methods = {f"{row['method']}, {results.shot_name(row['shot'])}": row["params"] for row in rows}
    yield _folded("Protocol and resolved methods", content["protocol"] | methods)
    if storage.exists(sheet := file.with_name(f"{file.stem}-soc.png")):
        yield tag("h3", "What SOC matches")
        yield tag(
            "p",
            "A row for each class of the first episode. A support image shows the crop that its "
            "class shares most, and a query the crop that matches it first.",
        )
        yield page.image(sheet.read_bytes(), "Support and query images with SOC's first crops outlined")
    if storage.exists(episodes := file.with_name(f"{file.stem}-episodes.npz")):
        yield from by_class(episodes)


def _by_shot(rows: Sequence[results.ResultRow]) -> list[results.ResultRow]:
    return sorted(rows, key=lambda row: row["shot"] or 0)


def _cells(row: results.ResultRow) -> list[object]:
    difference: object = ""
    if paired := row.get("paired"):
        text = "{difference:+z.2f} ± {ci95:.2f}".format(**paired)
        clear = abs(paired["difference"]) > paired["ci95"]
        difference = page.join([tag("strong", text) if clear else text, f" vs {paired['against']}"])
    method = row["method"] + (" (transductive)" if row["transductive"] else "")
    return [method, row["shot"] or "variable", f"{row['accuracy']:.2f} ± {row['ci95']:.2f}", difference]


def _cos(folder: epath.Path) -> Iterator[Html]:
    if storage.exists(folder / "crops.png"):
        yield tag("h2", "What COS takes for foreground")
        yield tag("p", "A row for each of the first classes: two images with their top box and best crops.")
        yield page.image((folder / "crops.png").read_bytes(), "Training images and their best crops")
    if storage.exists(folder / "overlap.json"):
        text = "The top box's mean IoU with the true box is {top:.3f}; a random crop's is {random:.3f}."
        yield tag("p", text.format(**storage.read_json(folder / "overlap.json")))


def _folded(title: str, values: dict[str, Any]) -> Html:
    """Returns a collapsed table of nested settings, by dotted name."""
    return tag(
        "details", tag("summary", title), page.table(["name", "value"], settings.flatten(values).items())
    )
