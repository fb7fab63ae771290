"""Formats tables as Markdown, CSV and LaTeX."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fsljax.core.text import csv_text, latex_text, markdown_text
from fsljax.evaluation import results
from fsljax.report.table.cells import Cell, Difference
from fsljax.report.table.grouping import ResultGroup


def as_markdown(tables: Sequence[ResultGroup]) -> str:
    blocks = []
    for table in tables:
        header, *lines = ([markdown_text(cell) for cell in line] for line in _grid(table))
        blocks += [markdown_text(_caption(table)), results.markdown(header, lines)]
    return "\n\n".join(blocks)


def as_latex(tables: Sequence[ResultGroup]) -> str:
    blocks = []
    for table in tables:
        grid = _grid(table)
        header, *lines = (" & ".join(map(latex_text, line)) + r" \\" for line in grid)
        start = [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(_caption(table))}}}"]
        start += [rf"\begin{{tabular}}{{{'l' * len(grid[0])}}}", r"\hline", header, r"\hline"]
        blocks.append("\n".join([*start, *lines, r"\hline", r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join(blocks)


def as_csv(tables: Sequence[ResultGroup]) -> str:
    """Returns CSV with a line for each method and shot, and one value in each column."""
    records = [record for table in tables for record in _records(table)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0])
    for record in records:
        writer.writerow(
            csv_text(x) if isinstance(x, str) else round(x, 4) if isinstance(x, float) else x
            for x in record.values()
        )
    return text.getvalue().removesuffix("\n")


FORMATS: dict[str, Callable[[Sequence[ResultGroup]], str]] = {
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
}


def _grid(table: ResultGroup) -> list[list[str]]:
    """Returns the text of every cell: first the header, and then each line."""
    several_backbones = len({line.backbone for line in table.lines}) > 1
    compared = len(table.lines) > 1
    header = ["backbone", "method"] if several_backbones else ["method"]
    for shot in table.shots:
        header.append(results.shot_name(shot))
        if compared:
            header.append("vs first")
    grid = [header]
    for line in table.lines:
        method = line.method + (" (transductive)" if line.rows[0]["transductive"] else "")
        cells = [line.backbone, method] if several_backbones else [method]
        for shot in table.shots:
            cells.append(_accuracy_text(line.cells.get(shot)))
            if compared:
                cells.append(_difference_text(table.difference(line, shot)))
        grid.append(cells)
    return grid


def _accuracy_text(cell: Cell | None) -> str:
    if cell is None:
        return ""
    if cell.spread is None:
        return f"{cell.accuracy:.2f} ± {cell.ci95:.2f} (1 seed)"
    kind = "seeds" if cell.trainings > 1 else "episode seeds"
    return f"{cell.accuracy:.2f} ± {cell.spread:.2f} sd ({len(cell.by_seed)} {kind})"


def _difference_text(gap: Difference | None) -> str:
    if gap is None:
        return ""
    pairing = "paired" if gap.paired else "unpaired"
    return f"{gap.mean:+z.2f} ± {gap.ci95:.2f} ({pairing} {gap.over})"


def _caption(table: ResultGroup) -> str:
    first = table.rows[0]
    backbones = {line.backbone for line in table.lines}
    counts = " / ".join(dict.fromkeys(f"{row['episodes']:,}" for row in table.rows))
    synthetic = "synthetic, " if first.get("synthetic") else ""
    about = f"{synthetic}split: {first['split']}, images: {table.fingerprint}"
    with_backbone = f" with {min(backbones)}" if len(backbones) == 1 else ""
    episodes = "disjoint episodes" if first.get("disjoint") else "episodes"
    sentences = [
        f"On {first.get('data')} ({about}){with_backbone}:",
        f"{results.describe_episodes(first)}, {counts} {episodes}.",
        "Accuracy in %, ± the 95% interval over episodes, or the standard deviation (sd) over seeds.",
    ]
    if len(table.lines) > 1:
        sentences.append("A difference has a 95% interval over the seeds or episodes named beside it.")
    for line in table.lines:
        for row in line.rows:
            if row.get("seen_in_training"):
                sentences.append(f"WARNING: {line.backbone} was trained on some of these classes.")
            if "note" in row:
                sentences.append(f"{line.method} {row['note']}.")
            if "published" in row:
                sentences.append(results.published_note(row))
    return " ".join(filter(None, dict.fromkeys(sentences)))


def _records(table: ResultGroup) -> Iterator[dict[str, Any]]:
    """Yields the CSV's columns for each method and shot."""
    for line in table.lines:
        for shot, cell in line.cells.items():
            row = cell.entries[0].row
            gap = table.difference(line, shot)
            first = table.lines[0]
            yield {
                **{name: row.get(name) for name in ("data", "split", "synthetic")},
                "data_fingerprint": table.fingerprint,
                "backbone": line.backbone,
                "method": line.method,
                **{name: row.get(name) for name in ("way", "shot", "queries", "imbalance", "episodes")},
                **{name: row.get(name) for name in ("disjoint", "transductive", "seen_in_training")},
                "training_seeds": cell.trainings,
                "episode_seeds": len({entry.protocol["seed"] for entry in cell.entries}),
                "accuracy": cell.accuracy,
                "ci95": cell.ci95 if cell.spread is None else None,
                "sd": cell.spread,
                "against_backbone": gap and first.backbone,
                "against_method": gap and first.method,
                "difference": gap and gap.mean,
                "difference_ci95": gap and gap.ci95,
                "paired": gap and gap.paired,
                "interval_over": gap and gap.over,
            }
