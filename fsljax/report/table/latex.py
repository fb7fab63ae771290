"""Renders tables of results as LaTeX that needs only `booktabs`, and fits a text width of 16 cm.

TeX does not shrink a table, so widths are estimated here. Long names wrap, and a table with too many shots
or rows continues in further floats.
"""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fsljax.report.table.latex_text import latex_text, width_of
from fsljax.report.table.model import Estimate, ResultsTable, TableRow

# Widths are in em of the table's font. In a 12 pt document `\small` has an em of 10.95 pt, so this is 16 cm.
_WIDTH = 41.5
_GAP = 1.0  # The space between two columns.
_NAMES_AT_LEAST = 13.0  # The width that the names are granted, if they need it, before another shot is added.
_LINES = 36  # The lines of text in one float, apart from its header.


class _Block(NamedTuple):
    """The part of a table that one float shows."""

    shots: range
    name_widths: list[float | None]  # None for a column whose names need not wrap.
    rows: range  # Indices into the measured rows, followed by the published ones.


def as_latex(tables: Sequence[ResultsTable]) -> str:
    floats = []
    for table in tables:
        blocks = list(_blocks(table))
        for block in blocks:
            caption = table.caption if block is blocks[0] else "The table before, continued."
            floats.append(_float(table, block, caption, table.notes if block is blocks[-1] else []))
    return "% Needs \\usepackage{booktabs}.\n" + "\n\n".join(floats)


def _rows(table: ResultsTable) -> list[TableRow]:
    return [*table.measured, *(row.with_remark(row.source) for row in table.published)]


def _blocks(table: ResultsTable) -> Iterator[_Block]:
    rows = _rows(table)
    columns = zip(table.name_titles, *(row.names for row in rows), strict=True)
    natural = [max(map(width_of, column)) for column in columns]
    widest_shot = max(_shot_width(table, shot) for shot in range(len(table.shots)))
    room = _WIDTH - _GAP * (len(natural) - 1)
    most = max(int((room - min(sum(natural), _NAMES_AT_LEAST)) / widest_shot), 1)
    together = math.ceil(len(table.shots) / math.ceil(len(table.shots) / most))  # Blocks of similar sizes.
    widths = _share(natural, room - together * widest_shot)
    prose = math.ceil(width_of(" ".join([table.caption, *table.notes])) / _WIDTH)
    for first_shot in range(0, len(table.shots), together):
        shots = range(first_shot, min(first_shot + together, len(table.shots)))
        start = lines = 0
        for index, row in enumerate(rows):
            own = max(_lines(name, width) for name, width in zip(row.names, widths, strict=True))
            if lines + own > max(_LINES - prose, _LINES // 2) and index > start:
                yield _Block(shots, widths, range(start, index))
                start, lines = index, 0
            lines += own
        yield _Block(shots, widths, range(start, len(rows)))


def _shot_width(table: ResultsTable, shot: int) -> float:
    """Returns the width of one shot's columns, with the gaps before them."""

    def width(figure: Estimate | None) -> float:
        if figure is None:
            return 0
        # A bold digit is 0.575 em wide, and a digit of the margin 0.39 em.
        margin = 0.9 + 0.37 * len(f"{figure.margin or 0:.2f}")
        return 0.54 * len(figure.mean_text) + margin + 0.5 * len(figure.mark)

    figures = zip(*(row.figures[shot] for row in _rows(table)), strict=True)
    titles = ["accuracy", table.difference_title] if table.difference_title else [table.shots[shot]]
    widths = [max(width_of(title), *map(width, own)) for title, own in zip(titles, figures, strict=True)]
    return max(sum(widths) + _GAP * len(widths), width_of(table.shots[shot]) + _GAP)


def _share(natural: Sequence[float], room: float) -> list[float | None]:
    """Shares `room` among columns. One that fits its share keeps its natural width, and gets None."""
    widths: list[float | None] = [None] * len(natural)
    for done, index in enumerate(sorted(range(len(natural)), key=natural.__getitem__)):
        share = room / (len(natural) - done)
        if natural[index] > share:
            widths[index] = math.floor(10 * share) / 10
        room -= min(natural[index], share)
    return widths


def _lines(name: str, width: float | None) -> int:
    """Estimates the number of lines that a name takes in a column of this width."""
    if width is None or not name:
        return 1
    return len(textwrap.wrap(name, max(int(len(name) * width / width_of(name)), 1)))


def _float(table: ResultsTable, block: _Block, caption: str, notes: Sequence[str]) -> str:
    per_shot = 2 if table.difference_title else 1
    names = "".join("l" if width is None else f"p{{{width}em}}" for width in block.name_widths)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_justified(caption)}}}",
        rf"\medskip\small\setlength{{\tabcolsep}}{{{_GAP / 2}em}}",
        rf"\begin{{tabular}}{{@{{}}{names}{'r' * per_shot * len(block.shots)}@{{}}}}",
        r"\toprule",
        *_header(table, block),
        *_body(table, block),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if notes:
        lines += [r"\par\smallskip\footnotesize", *(latex_text(note, longest=16) for note in notes)]
    return "\n".join([*lines, r"\end{table}"])


def _justified(text: str) -> str:
    """Escapes text for a justified paragraph, where a line that ends inside a long word must end short."""
    return latex_text(text, longest=16).replace(r"\allowbreak", r"\hfil\allowbreak\hfilneg")


def _header(table: ResultsTable, block: _Block) -> list[str]:
    names = [title.capitalize() for title in table.name_titles]
    shots = [latex_text(table.shots[shot]) for shot in block.shots]
    if not table.difference_title:
        return [_line([*names, *shots])]
    starts = range(len(names) + 1, len(names) + 2 * len(shots), 2)
    return [
        _line([""] * len(names) + [rf"\multicolumn{{2}}{{c}}{{{shot}}}" for shot in shots]),
        " ".join(rf"\cmidrule(l){{{start}-{start + 1}}}" for start in starts),
        _line(names + ["Accuracy", latex_text(table.difference_title)] * len(shots)),
    ]


def _body(table: ResultsTable, block: _Block) -> Iterator[str]:
    """Yields the rows. A backbone with several methods is named once, with some space above it."""
    rows = _rows(table)
    above: TableRow | None = None
    for index in block.rows:
        row = rows[index]
        names = list(row.names)
        if above is None or index == len(table.measured):
            yield r"\midrule"
            if index >= len(table.measured):
                columns = len(names) + sum(len(row.figures[shot]) for shot in block.shots)
                yield _line(
                    [rf"\multicolumn{{{columns}}}{{@{{}}l}}{{\emph{{Published, not measured here}}}}"]
                )
        elif len(names) > 1 and index < len(table.measured):
            if names[0] == above.names[0]:
                names[0] = ""
            else:
                yield r"\addlinespace"
        cells = [_name(name, width) for name, width in zip(names, block.name_widths, strict=True)]
        yield _line(cells + [_figure(figure) for shot in block.shots for figure in row.figures[shot]])
        above = row


def _name(name: str, width: float | None) -> str:
    if width is None or width_of(name) <= width:
        return latex_text(name)
    return rf"\raggedright\hangindent=1em {latex_text(name, longest=width - 1)}"


def _figure(figure: Estimate | None) -> str:
    if figure is None:
        return ""
    text = figure.mean_text.replace("-", "$-$").replace("+", "$+$")
    if figure.best:
        text = rf"\textbf{{{text}}}"
    margin = rf"\scriptsize\,$\pm${figure.margin or 0:.2f}"
    # Where there is no margin, its place is left blank, to keep the column aligned.
    text += rf"\phantom{{{margin}}}" if figure.margin is None else f"{{{margin}}}"
    # The mark comes first, so that the digits of a right-aligned column stay aligned.
    return rf"\textsuperscript{{{figure.mark}}}{text}" if figure.mark else text


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
