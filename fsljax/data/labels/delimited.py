"""Reads a CSV or plain-text list, inferring its separator and header from the images that it names."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection

from etils import epath

from fsljax.core.errors import UserError
from fsljax.data.labels.cell_table import CellTable, NumberedRow, is_number, read_text, title_key
from fsljax.data.labels.columns import CLASS, IMAGE, LIKE_CLASS
from fsljax.data.labels.finder import Finder, is_image
from fsljax.data.layout import Layout
from fsljax.data.naming import grouping, split_named

_SEPARATORS = ",;\t| "
_SAMPLE = 200  # This many lines are examined to choose the separator.


def read(path: epath.Path, finder: Finder, layout: Layout) -> CellTable:
    """Reads a file as a table, using the separator that turns the most lines into known images or classes."""

    def split(text: str, separator: str) -> list[NumberedRow]:
        if separator != " ":
            return _split_rows(text, separator, path)
        lines = [(line, " ".join(cells)) for line, cells in _split_rows(text, "\0", path, quoted=False)]
        rows = [(line, _words(content, finder)) for line, content in lines]
        return [row for row in rows if not row[1][0].startswith("#") or finder.has_image(row[1][0])]

    def score(separator: str) -> tuple[float, int, int]:
        rows = [cells[:50] for _, cells in split(top, separator)]
        found = sum(any(map(finder.has_image, cells)) + finder.has_class(cells[0]) / 2 for cells in rows)
        named = sum(any(map(is_image, cells)) for cells in rows)
        # Splitting at whitespace also splits at tabs and inside cells, so it must win by a clear margin.
        return (0.7 * found, named, 0) if separator == " " else (found, named, sum(map(len, rows)))

    text = read_text(path)
    top = "\n".join(text.lstrip()[:100_000].splitlines()[:_SAMPLE])
    separator = max(_SEPARATORS, key=score)
    titles, rows = split_header(split(text, separator), finder, layout)
    if separator == " " and len(titles) <= 2 and not any(is_image(c) for _, row in rows for c in row[1:]):
        rows = _join_label_words(rows)
    widths = {len(_trimmed(cells)) for _, cells in rows}
    if titles and rows and widths == {len(titles) + 1} and _has_row_names(titles, rows):
        titles = ["", *titles]
    return CellTable(str(path), titles or [""] * usual_width(rows), rows)


def read_titled(path: epath.Path, titles: Collection[str]) -> CellTable:
    """Reads a table that names no images. Its header is the first row of several cells with one of `titles`.

    The titles must be in `title_key`'s form. The table is empty if there is no such row.
    """
    text, tables = read_text(path), [CellTable(str(path), [], [])]
    for separator in _SEPARATORS.strip(" "):
        rows = _split_rows(text, separator, path)
        for at, (_, cells) in enumerate(rows[:30]):
            if len(header := _trimmed(cells)) > 1 and set(titles) & set(map(title_key, header)):
                tables.append(CellTable(str(path), header, [row for row in rows[at:] if row[1] != cells]))
                break
    return max(tables, key=lambda table: len(table.titles))


def usual_width(rows: list[NumberedRow]) -> int:
    """Returns the commonest number of cells in a row, not counting empty ones at its end."""
    return Counter(len(_trimmed(cells)) for _, cells in rows).most_common(1)[0][0] if rows else 0


def _split_rows(text: str, separator: str, path: epath.PathLike, quoted: bool = True) -> list[NumberedRow]:
    """Parses delimited text into numbered rows of stripped cells, leaving out empty rows and comments."""
    lines = io.StringIO(text, newline=None)
    quote = '"' if quoted else None
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith(("# ", "sep="))]


def split_header(
    rows: list[NumberedRow], finder: Finder, layout: Layout
) -> tuple[list[str], list[NumberedRow]]:
    """Returns the column titles, which are empty if there is no header, and the rows of data.

    Any rows above the header are a caption, and are dropped.
    """

    def names_image(cells: list[str]) -> bool:
        return any(is_image(cell) or finder.has_image(cell) for cell in cells)

    def is_data(cells: list[str]) -> bool:
        # A row whose image is missing looks like a header, but one of its values recurs further down.
        below = [cells for _, cells in rows[first : first + 100 * _SAMPLE]]
        recurs = any(cell and [cell] == row[at : at + 1] for at, cell in enumerate(cells) for row in below)
        return recurs and cells != [str(place) for place in range(len(cells))]  # pandas' titles are 0, 1, ...

    top = [cells for _, cells in rows[:30]]
    known = {*IMAGE, *CLASS, *LIKE_CLASS, title_key(layout.image_column), title_key(layout.label_column)}
    known = {title for title in known if title and not title.isdecimal()}
    first = next((index for index, cells in enumerate(top) if names_image(cells)), len(top))
    width = min(len(_trimmed(top[first])), 2) if first < len(top) else 1
    above = [at for at, cells in enumerate(top[: first + 1]) if len(_trimmed(cells)) >= width]
    titled = [at for at in above if known & set(map(title_key, top[at])) and not any(map(is_image, top[at]))]
    if not titled and first == len(top):
        return [], rows
    above = [at for at in above if at < first]
    if headers := titled or [at for at in above if not is_data(top[at])]:
        header = top[headers[-1]]
        return _trimmed(header), [row for row in rows[headers[-1] :] if row[1] != header]
    return [], rows[min(above, default=first) :]


def _words(line: str, finder: Finder) -> list[str]:
    """Splits a line at whitespace, except inside quotes or the name of an image or of a class folder."""
    words = list(re.finditer(r'"[^"]*"|\S+', line))
    cells = [word[0].strip('"') for word in words]
    starts = [] if line.startswith('"') else [line[: word.end()] for word in words[:20]]
    for is_name in finder.has_image, finder.has_class, is_image:
        # Find the longest run of leading words that forms a name.
        count = next((count for count in range(len(starts), 0, -1) if is_name(starts[count - 1])), 0)
        if count:
            return [starts[count - 1], *cells[count:]]
        if starts and any(is_image(cell) and finder.has_image(cell) for cell in cells):
            return [" ".join(cells[:-1]), cells[-1]] if is_image(cells[-1]) else cells
    return cells


def _join_label_words(rows: list[NumberedRow]) -> list[NumberedRow]:
    """Joins the words after each image's name into one label, such as `blue jay`.

    Trailing words stay separate columns if they are a number or the name of a split on every line.
    """
    tails = [cells[1:] for _, cells in rows]

    def is_column(count: int) -> bool:
        return all(len(t) > count and (is_number(t[-count]) or split_named(t[-count])) for t in tails)

    def labels(kept: int) -> list[str]:
        return [" ".join(tail[: len(tail) - kept]) for tail in tails]

    kept = len(list(itertools.takewhile(is_column, range(1, len(tails[0]))))) if tails else 0
    if kept == 1 and is_number(tails[0][-1]) and not is_number(tails[0][0]):
        # The number may be part of the label (`Boeing 707`) or a class index (`wren 3`). It is an index if
        # the words alone give the same classes, and more than one.
        kept = grouping(labels(0)) == grouping(labels(1)) and len(set(labels(1))) > 1
    return [
        (line, [cells[0], label, *cells[len(cells) - kept :]] if label else cells)
        for (line, cells), label in zip(rows, labels(kept), strict=True)
    ]


def _has_row_names(titles: list[str], rows: list[NumberedRow]) -> bool:
    """Returns whether the rows start with an extra column that has no title, as R writes them."""
    cells = rows[0][1]
    return any(title_key(title) in IMAGE and is_image(cells[at + 1]) for at, title in enumerate(titles))


def _trimmed(cells: list[str]) -> list[str]:
    """Returns the cells without the empty ones at the end."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]
