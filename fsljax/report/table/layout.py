"""Arranges results as a `ResultsTable`: the rows' names, the figures, the caption and the notes."""

import collections
import dataclasses
import string
from collections.abc import Callable, Iterator, Sequence

from fsljax.core.text import abbreviate, shot_name
from fsljax.report.table import wording
from fsljax.report.table.entries import ResultEntry, ResultRow
from fsljax.report.table.grouping import Line, ResultGroup, grouped
from fsljax.report.table.labels import Label, shortest_names
from fsljax.report.table.model import Estimate, ResultsTable, TableRow
from fsljax.report.table.published import PublishedRow
from fsljax.report.table.recipes import Recipe


def evaluation_table(rows: Sequence[ResultRow]) -> ResultsTable:
    """Lays out one evaluation, in which one backbone met each method on one or more data sets."""
    backbone = Recipe(name="", facts={})
    entries = [ResultEntry(file=None, row=row, protocol={"seed": 0}, recipe=backbone) for row in rows]
    groups = []
    for of_data in grouped(entries, lambda entry: entry.row.get("data")):
        methods = grouped(of_data, lambda entry: entry.row["method"])
        lines = [Line.of(Label(""), Label(own[0].row["method"]), own) for own in methods]
        groups.append(ResultGroup(fingerprint="", lines=lines))
    shots = list(dict.fromkeys(row["shot"] for row in rows))
    against = next((row["paired"]["against"] for row in rows if "paired" in row), None)
    measured = [
        TableRow([group.data, _method_name(line)] if len(groups) > 1 else [_method_name(line)], figures)
        for group in groups
        for line, figures in zip(group.lines, _figures(group, shots, compared=bool(against)), strict=True)
    ]
    sets = ", ".join(wording.describe_data(group.rows[0]) for group in groups)
    caption = f"{sets}: {wording.describe_protocol(rows)}, one backbone. Accuracy in % with 95% intervals."
    if any(row.get("seen_in_training") for row in rows):
        caption += " WARNING: the backbone was trained on some of these classes."
    return ResultsTable(
        caption=caption,
        name_titles=["data", "method"] if len(groups) > 1 else ["method"],
        shots=[shot_name(shot) for shot in shots],
        difference_title=against and f"vs {against}",
        measured=measured,
        published=[],
        notes=list(dict.fromkeys(note for row in rows for note in wording.evaluation_notes(row))),
    )


def pooled_tables(groups: Sequence[ResultGroup]) -> list[ResultsTable]:
    """Lays out results from several backbones and seeds. What all rows share is said once, in the caption."""
    # A caption gives the images' fingerprint only if other images go by the same name.
    images = {(wording.describe_data(group.rows[0]), group.fingerprint) for group in groups}
    ambiguous = len({name for name, _ in images}) < len(images)
    return [_pooled_table(group, group.fingerprint if ambiguous else "") for group in groups]


def _pooled_table(group: ResultGroup, fingerprint: str) -> ResultsTable:
    lines, shots = group.lines, group.shots
    accuracies = [wording.describe_accuracy(cell) for line in lines for cell in line.cells.values()]
    gaps = (group.difference(line, shot) for line in lines for shot in shots)
    differences = [wording.describe_difference(gap) for gap in gaps if gap]
    usual = [collections.Counter(kinds).most_common(1)[0][0] for kinds in (accuracies, differences) if kinds]
    unusual = [kind for kind in dict.fromkeys(accuracies + differences) if kind not in usual]
    marks = {kind: _letters(index) for index, kind in enumerate(unusual)}

    columns, shared = _name_columns(lines)
    figures = _figures(group, shots, compared=bool(differences), mark=lambda kind: marks.get(kind, ""))
    about = wording.describe_data(group.rows[0], fingerprint)
    caption = [
        f"On {about}{' with ' if shared else ''}{' and '.join(shared)}:",
        f"{wording.describe_protocol(group.rows)}. Accuracy in %: {usual[0]}.",
    ]
    if differences:
        caption.append(f"Differences from the first row are {usual[1]}. The best measured accuracy is bold.")
    if group.published:
        benchmarks = " and ".join(dict.fromkeys(row.data for row in group.published if row.data))
        figures_of = f"Published figures for {benchmarks}" if benchmarks else "Published figures"
        caption.append(f"{figures_of} were not measured here, and their protocols may differ.")
    leaks = dict.fromkeys(line.backbone.full for line in lines if any(map(_seen_in_training, line.rows)))
    if leaks:
        caption.append(f"WARNING: trained on some of these classes: {abbreviate(list(leaks))}.")
    notes = [
        f"({m}) {'Accuracy' if kind in accuracies else 'Difference'}: {kind}." for kind, m in marks.items()
    ]
    return ResultsTable(
        caption=" ".join(caption),
        name_titles=list(columns),
        shots=[shot_name(shot) for shot in shots],
        difference_title="vs first" if differences else None,
        measured=[TableRow(names, own) for own, *names in zip(figures, *columns.values(), strict=True)],
        published=[_published_row(row, list(columns), shots, bool(differences)) for row in group.published],
        notes=list(dict.fromkeys([*notes, *_notes(lines)])),
    )


def _name_columns(lines: Sequence[Line]) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the columns that name the rows, by title, and the names that are left to the caption."""
    backbones, methods = [line.backbone for line in lines], [_method_name(line) for line in lines]
    if len({label.full for label in backbones}) == 1:
        return {"method": methods}, [backbones[0].full]
    names = shortest_names(backbones)
    shared = [] if names == [label.full for label in backbones] else [backbones[0].name]
    if len(set(methods)) == 1:
        return {"backbone": names}, [*shared, f"the method {methods[0]}"]
    return {"backbone": names, "method": methods}, shared


def _method_name(line: Line) -> str:
    transductive = any(row["transductive"] for row in line.rows)
    return f"{line.method.full} (transductive)" if transductive else line.method.full


def _seen_in_training(row: ResultRow) -> bool:
    return bool(row.get("seen_in_training"))


def _figures(
    group: ResultGroup,
    shots: Sequence[int | None],
    compared: bool,
    mark: Callable[[str], str] = lambda description: "",
) -> list[list[list[Estimate | None]]]:
    """Returns each line's figures by shot. `mark` gives the mark for a description from `wording`."""

    def accuracies(shot: int | None) -> list[Estimate | None]:
        column: list[Estimate | None] = []
        for line in group.lines:
            if cell := line.cells.get(shot):
                margin = cell.ci95 if cell.spread is None else cell.spread
                column.append(Estimate(cell.accuracy, margin, mark=mark(wording.describe_accuracy(cell))))
            else:
                column.append(None)
        return _with_best(column)

    def difference(line: Line, shot: int | None) -> Estimate | None:
        if gap := group.difference(line, shot):
            return Estimate(gap.mean, gap.ci95, signed=True, mark=mark(wording.describe_difference(gap)))
        return None

    columns = {shot: accuracies(shot) for shot in shots}
    return [
        [[columns[shot][at], difference(line, shot)] if compared else [columns[shot][at]] for shot in shots]
        for at, line in enumerate(group.lines)
    ]


def _with_best(column: list[Estimate | None]) -> list[Estimate | None]:
    """Marks the best of two or more figures. Figures that are printed alike are equally good."""
    present = [figure for figure in column if figure]
    if len(present) < 2:
        return column
    best = max(present, key=lambda figure: figure.mean).mean_text
    return [figure and dataclasses.replace(figure, best=figure.mean_text == best) for figure in column]


def _published_row(
    row: PublishedRow, titles: Sequence[str], shots: Sequence[int | None], compared: bool
) -> TableRow:
    names = [row.backbone, row.method]
    if len(titles) == 1:
        names = [f"{row.method}, {row.backbone}" if row.backbone else row.method]
    accuracies = [row.figures.get(shot) for shot in shots]
    figures = [[figure, None] if compared else [figure] for figure in accuracies]
    return TableRow(names=names, figures=figures, source=row.source)


def _notes(lines: Sequence[Line]) -> Iterator[str]:
    # Labels are made for all tables together, so a label's namesakes may be in another table.
    distinct = {label for line in lines for label in (line.backbone, line.method)}
    namesakes = collections.Counter(label.name for label in distinct)
    for line in lines:
        for label in line.backbone, line.method:
            if label.unshown and namesakes[label.name] > 1:
                yield f"The rows of {label.name} also differ in {abbreviate(label.unshown)}."
        yield from (f"{line.method.full} {row['note']}." for row in line.rows if "note" in row)


def _letters(index: int) -> str:
    """Returns a, b, ..., z, aa, bb and so on."""
    repeats, letter = divmod(index, 26)
    return string.ascii_lowercase[letter] * (repeats + 1)
