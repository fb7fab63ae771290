"""Compares several runs: their learning curves in one figure, and a page with that and their results."""

import json
from collections.abc import Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.run_files import RunFiles
from fsljax.report import curves, page
from fsljax.report.page import tag
from fsljax.report.run import existing_run
from fsljax.report.table import read_entries, tabulate
from fsljax.report.table.html import as_html
from fsljax.report.table.labels import Label, chosen_names, recipe_labels, shortest_names
from fsljax.report.table.layout import pooled_tables
from fsljax.report.table.recipes import Recipe, fill_in_defaults, run_recipe
from fsljax.training.logs import read_metrics


class RunComparison:
    """Runs, finished or not, with the seeds of each recipe under one name."""

    def __init__(self, workdirs: Sequence[epath.PathLike], names: Sequence[str] = ()):
        """`names` has the values of `--name`."""
        runs = list({run.folder: run for run in map(existing_run, workdirs)}.values())
        finished = [run.folder for run in runs if storage.exists(next(run.results_files()))]
        self.unfinished = [run.folder for run in runs if run.folder not in finished]
        labels = _labels(runs)
        entries = read_entries(finished)
        methods = [Label(entry.row["method"]) for entry in entries]
        chosen = chosen_names(names, [*labels.values(), *methods], labels)
        shown = shortest_names([label.renamed(chosen) for label in labels.values()])
        self.logs: dict[str, list[curves.Log]] = {}
        for run, name in zip(runs, shown, strict=True):
            self.logs.setdefault(name, []).append(read_metrics(run.folder))
        # The table has only the finished runs, so its own labels may differ. Runs are renamed by folder.
        renamed = [f"{run}={chosen[labels[run].full]}" for run in finished if labels[run].full in chosen]
        renamed += [f"{label.name}={chosen[label.name]}" for label in methods if label.name in chosen]
        self.groups = tabulate(entries, renamed)

    def write_curves(self, output: epath.PathLike) -> None:
        figure = curves.comparison(self.logs, curves.format_of(output))
        if figure is None:
            raise UserError("No run has logged a training step yet, so there are no curves to plot.")
        storage.write_bytes(output, figure)

    def write_page(self, output: epath.PathLike) -> epath.Path:
        file = page.checked_path(output)
        figure = curves.comparison(self.logs, "svg")
        sections = [tag("h2", "Results"), *map(as_html, pooled_tables(self.groups))]
        sections += [tag("p", f"{folder} is unfinished, and has no results.") for folder in self.unfinished]
        if figure:
            sections += [tag("h2", "Learning curves"), page.image(figure, "Learning curves", "image/svg+xml")]
        page.write_page(file, f"{sum(map(len, self.logs.values()))} runs", *sections)
        return file


def _labels(runs: Sequence[RunFiles]) -> dict[epath.Path | None, Label]:
    """Returns each run's label, by its folder. The seeds of one recipe have the same."""
    recipes = [run_recipe(run, _protocol(run)) for run in runs]
    fill_in_defaults(set(recipes))
    if not all(map(_protocol, runs)):  # An unfinished run has not recorded these, so they cannot be compared.
        for recipe in recipes:
            del recipe.facts["training precision"]
            recipe.facts.pop("training code", None)

    def key(recipe: Recipe) -> str:
        return json.dumps(recipe.facts, sort_keys=True)

    distinct = {key(recipe): recipe for recipe in recipes}
    labels = dict(zip(distinct, recipe_labels(list(distinct.values())), strict=True))
    return {recipe.run: labels[key(recipe)] for recipe in recipes}


def _protocol(run: RunFiles) -> dict[str, object]:
    file = next(run.results_files())
    return storage.read_json(file)["protocol"] if storage.exists(file) else {}
