"""Writes a run's report as one HTML page, from the run's folder but without its images or checkpoints."""

import fnmatch
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath

from fsljax.config import Config
from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.core.run_files import RunFiles
from fsljax.core.text import shot_name
from fsljax.report import curves, page
from fsljax.report.confusions import by_class
from fsljax.report.page import Html, tag
from fsljax.report.table.html import as_html
from fsljax.report.table.layout import evaluation_table
from fsljax.runs import Run
from fsljax.training.logs import read_metrics

logger = logging.getLogger(__name__)


def write_report(workdir: epath.PathLike, output: epath.PathLike | None = None) -> epath.Path:
    """Writes the page, by default as `report.html` in the run, and returns its path."""
    run = Run(existing_run(workdir).folder)
    file = page.checked_path(output or run.folder / "report.html")
    config = run.config()
    sections = [_summary(run, config), _training(run, config)]
    # epath's glob would take brackets in the folder's own name for a pattern.
    stored = [run.folder / name for name in fnmatch.filter(storage.entries(run.folder)[1], "results*.json")]
    # By length first, so that results-2 follows results and precedes results-10.
    stored.sort(key=lambda path: (len(path.name), path.name))
    sections += [*map(_results, stored), _cos(run.folder / "cos")]
    page.write_page(file, f"Run {run.folder.name}", *map(_readable_part, sections))
    return file


def existing_run(workdir: epath.PathLike) -> RunFiles:
    run = RunFiles(workdir)
    if not run.exists():
        raise UserError(f"There is no run in {run.folder}. Give the --workdir of `fsljax run`.")
    return run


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
    metrics = read_metrics(run.folder)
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
        yield from curves.as_images({"": [lines]}, name)


def _results(file: epath.Path) -> Iterator[Html]:
    yield tag("h2", f"Results: {file.name}")
    content = storage.read_json(file)
    rows = content.get("results")
    if not rows:
        raise UserError(f"{file} holds no results.")
    yield as_html(evaluation_table(rows))
    if any("paired" in row for row in rows):
        note = "Differences are over the same episodes, and the best accuracy is bold."
        yield tag("p", note, " The intervals cover the draw of episodes, not of images or training seeds.")
    methods = {f"{row['method']}, {shot_name(row['shot'])}": row["params"] for row in rows}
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
