"""Tables as Markdown, CSV and LaTeX."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fsljax.core.text import csv_text, latex_text, markdown_text
from fsljax.evaluation import results
from fsljax.report.table.cells import Cell, Difference
from fsljax.report.table.grouping import Table


def as_markdown(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        header, *lines = ([markdown_text(cell) for cell in line] for line in _grid(table))
        blocks += [markdown_text(_caption(table)), results.markdown(header, lines)]
    return "\n\n".join(blocks)


def as_latex(tables: Sequence[Table]) -> str:
    blocks = []
    for table in tables:
        grid = _grid(table)
        header, *lines = (" & ".join(map(latex_text, line)) + r" \\" for line in grid)
        start = [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(_caption(table))}}}"]
        start += [rf"\begin{{tabular}}{{{'l' * len(grid[0])}}}", r"\hline", header, r"\hline"]
        blocks.append("\n".join([*start, *lines, r"\hline", r"\end{tabular}", r"\end{table}"]))
    return "\n\n".join(blocks)


def as_csv(tables: Sequence[Table]) -> str:
    """A line for each method and shot, with one number a column."""
    records = [record for table in tables for record in _records(table)]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(records[0])
    for record in records:
        writer.writerow(
            csv_text(x) if isinstance(x, str) else round(x, 4) if isinstance(x, float) else x
            for x in record.values()
        )
    return text.getvalue().removesuffix("\n")


FORMATS: dict[str, Callable[[Sequence[Table]], str]] = {
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
}


def _grid(table: Table) -> list[list[str]]:
    """The header, then the lines."""
    several, compared = len({line.backbone for line in table.lines}) > 1, len(table.lines) > 1
    grid = [["backbone"] * several + ["method"]]
    for shot in table.shots:
        grid[0] += [results.shot_name(shot)] + ["vs first"] * compared
    for line in table.lines:
        cells = [line.backbone] * several + [line.method + " (transductive)" * line.rows[0]["transductive"]]
        for shot in table.shots:
            cells += [_figure(line.cells.get(shot))] + [_gap(table.difference(line, shot))] * compared
        grid.append(cells)
    return grid


def _figure(cell: Cell | None) -> str:
    if cell is None:
        return ""
    if cell.spread is None:
        return f"{cell.accuracy:.2f} ± {cell.ci95:.2f} (1 seed)"
    kind = "seeds" if cell.trainings > 1 else "episode seeds"
    return f"{cell.accuracy:.2f} ± {cell.spread:.2f} sd ({len(cell.by_seed)} {kind})"


def _gap(gap: Difference | None) -> str:
    return f"{gap.mean:+z.2f} ± {gap.ci95:.2f} ({'un' * (not gap.paired)}paired {gap.over})" if gap else ""


def _caption(table: Table) -> str:
    rows, backbones = table.rows, {line.backbone for line in table.lines}
    first, counts = rows[0], " / ".join(dict.fromkeys(f"{row['episodes']:,}" for row in rows))
    about = (
        f"{'synthetic, ' * first.get('synthetic', False)}split: {first['split']}, images: {table.fingerprint}"
    )
    sentences = [
        f"On {first.get('data')} ({about}){f' with {min(backbones)}' * (len(backbones) == 1)}:",
        f"{results.describe_episodes(first)}, {counts} {'disjoint ' * first.get('disjoint', False)}episodes.",
        "Accuracy in %, ± the 95% interval over episodes, or the standard deviation (sd) over seeds.",
        "A difference has a 95% interval over what it names." * (len(table.lines) > 1),
    ]
    for line in table.lines:
        for row in line.rows:
            if row.get("seen_in_training"):
                sentences.append(f"WARNING: {line.backbone} was trained on some of these classes.")
            if "note" in row:
                sentences.append(f"{line.method} {row['note']}.")
            if "published" in row:
                sentences.append(results.published_note(row))
    return " ".join(filter(None, dict.fromkeys(sentences)))


def _records(table: Table) -> Iterator[dict[str, Any]]:
    for line in table.lines:
        for shot, cell in line.cells.items():
            row, gap, first = cell.entries[0].row, table.difference(line, shot), table.lines[0]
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
