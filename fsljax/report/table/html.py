"""Renders a table of results as HTML."""

from fsljax.report import page
from fsljax.report.page import Html, tag
from fsljax.report.table.model import Estimate, ResultsTable


def as_html(table: ResultsTable) -> Html:
    rows = (
        [*row.names, *(_cell(figure) for shot in row.figures for figure in shot)] for row in table.marked_rows
    )
    notes = (tag("p", note) for note in table.notes)
    return page.join([tag("p", table.caption), page.table(table.header, rows), *notes])


def _cell(figure: Estimate | None) -> Html:
    if figure is None:
        return Html()
    text = tag("strong", figure) if figure.best else figure
    return page.join([text, tag("sup", figure.mark) if figure.mark else ""])
