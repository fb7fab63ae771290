"""Aligns rows of text in columns, for a terminal or as a Markdown table."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len


def padded(rows: Iterable[Sequence[str]]) -> list[list[str]]:
    """Pads each cell with spaces to its column's width. A Chinese character or an emoji takes two places."""
    rows = list(rows)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    ]


def plain_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Formats a table whose columns are separated by spaces."""
    return "\n".join("  ".join(row).rstrip() for row in padded([header, *rows]))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Formats a Markdown table. The cells are not escaped, so pass users' text through `markdown_text`."""
    titles, *body = padded([header, *rows])
    rule = ["-" * cell_len(title) for title in titles]
    return "\n".join(f"| {' | '.join(row)} |" for row in [titles, rule, *body])
