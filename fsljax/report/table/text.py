"""Renders a table of results for a terminal, and as Markdown."""

from collections.abc import Callable

from fsljax.core.columns import markdown_table
from fsljax.core.text import markdown_text
from fsljax.report.table.model import Estimate, ResultsTable


def as_text(table: ResultsTable) -> str:
    """Renders the table for reading in a terminal, where escapes and bold markers would only be noise."""
    return "\n".join([table.caption, "", _grid(table, escape=str, bold=""), *table.notes])


def as_markdown(table: ResultsTable) -> str:
    grid = _grid(table, escape=markdown_text, bold="**")
    return "\n\n".join([markdown_text(table.caption), grid, *map(markdown_text, table.notes)])


def _grid(table: ResultsTable, escape: Callable[[str], str], bold: str) -> str:
    def cell(figure: Estimate | None) -> str:
        if figure is None:
            return ""
        text = f"{bold}{figure}{bold}" if figure.best else str(figure)
        return f"{text} ({figure.mark})" if figure.mark else text

    rows = (
        [*map(escape, row.names), *(cell(figure) for shot in row.figures for figure in shot)]
        for row in table.marked_rows
    )
    return markdown_table([escape(title) for title in table.header], rows)
