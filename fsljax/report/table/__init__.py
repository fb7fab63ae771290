"""Turns results into tables with a row for each method and a column for each shot.

`entries` reads results, `grouping` and `cells` pool them over seeds, and `layout` arranges them as the
`ResultsTable` of `model`. Each format then has a renderer. None of this imports JAX, which takes seconds.
"""

from collections.abc import Callable, Sequence

from fsljax.report.table.entries import ResultRow, read_entries
from fsljax.report.table.grouping import ResultGroup, tabulate
from fsljax.report.table.latex import as_latex
from fsljax.report.table.layout import evaluation_table, pooled_tables
from fsljax.report.table.records import as_csv
from fsljax.report.table.text import as_markdown, as_text

__all__ = ["FORMATS", "evaluation_text", "read_entries", "tabulate"]

FORMATS: dict[str, Callable[[Sequence[ResultGroup]], str]] = {
    "markdown": lambda groups: "\n\n".join(map(as_markdown, pooled_tables(groups))),
    "csv": as_csv,
    "latex": lambda groups: as_latex(pooled_tables(groups)),
}


def evaluation_text(rows: Sequence[ResultRow]) -> str:
    """Formats the results of one evaluation for a terminal, as `fsljax evaluate` and `fsljax run` do."""
    return as_text(evaluation_table(rows))
