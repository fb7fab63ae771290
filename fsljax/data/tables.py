"""Reads delimited text files, tolerating the variations that people and spreadsheets produce."""

import csv
import dataclasses
import io
import re
from collections.abc import Collection, Mapping, Sequence

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import read_bytes
from fsljax.core.text import path_key

SEPARATORS = ",;\t| "
NumberedRow = tuple[int, list[str]]  # The line's number, and its cells.


@dataclasses.dataclass(frozen=True)
class CellTable:
    """A table of text cells from any kind of file. A column's `place` is its index, counted from 0."""

    path: str
    titles: list[str]  # Empty strings where the file has no header.
    rows: list[NumberedRow]
    unit: str = "line"  # What messages call a row: "line" or "entry".

    def column(self, place: int) -> list[str]:
        return [cells[place] if place < len(cells) else "" for _, cells in self.rows]

    def titled(self, titles: Sequence[str]) -> list[int]:
        """Returns the indices of the columns with these titles, which must be in `title_key`'s form.

        The indices are in the order of `titles`.
        """
        keys = [title_key(title) for title in self.titles]
        return [place for title in titles for place, key in enumerate(keys) if key == title]

    def name(self, place: int) -> str:
        """Returns a column's name for the user: its title if that is unique, or else its position from 1."""
        title = self.titles[place]
        return title if title and self.titles.count(title) == 1 else str(place + 1)

    def place(self, name: str) -> int:
        """Returns the index of the column that a user named by its title or by its position from 1."""
        if name in self.titles:
            return self.titles.index(name)
        if title_key(name) and (places := self.titled([title_key(name)])):
            return places[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.titles):
            return int(name) - 1
        raise UserError(f"{self.path} has no column {name!r}. {self.about_columns()}")

    def about_columns(self) -> str:
        """Returns a sentence that lists the columns, for use in messages."""
        names = [self.name(place) for place in range(len(self.titles))]
        more = " and more" if len(names) > 30 else ""
        return f"Its columns are {', '.join(names[:30])}{more}."

    def where(self, index: int) -> str:
        """Returns the file and number of a row, for use in messages."""
        return f"{self.path}, {self.unit} {self.rows[index][0]}"


def read_text(path: epath.PathLike) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def split_rows(text: str, separator: str, path: epath.PathLike, quoted: bool = True) -> list[NumberedRow]:
    """Parses delimited text into numbered rows of stripped cells, leaving out empty rows and comments."""
    lines = io.StringIO(text, newline=None)
    quote = '"' if quoted else None
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith(("# ", "sep="))]


def read_table(path: epath.PathLike, columns: Mapping[str, Collection[str]]) -> list[NumberedRow] | None:
    """Returns the rows below a file's header, with only the cells of `columns`.

    `columns` maps each required title to its accepted alternatives. The header is the row that has them all,
    and finding it determines the separator and where the table starts. Returns None if there is no such row.
    """
    text = read_text(path)
    top = "\n".join(text.lstrip()[:20_000].splitlines()[:30])
    for separator in SEPARATORS:
        for _, header in split_rows(top, separator, path):
            if places := _column_indices(header, columns):
                rows = split_rows(text, separator, path)
                start = [cells for _, cells in rows].index(header)
                return [_select_cells(row, header, places, path) for row in rows[start:] if row[1] != header]
    return None


def title_key(title: str) -> str:
    """Normalises a column's title to its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", path_key(title).casefold())


def _column_indices(header: Sequence[str], columns: Mapping[str, Collection[str]]) -> list[int] | None:
    titles = [title_key(cell) for cell in header]
    found = [
        [titles.index(title) for title in (name, *others) if title in titles]
        for name, others in columns.items()
    ]
    return [places[0] for places in found] if all(found) else None


def _select_cells(
    row: NumberedRow, header: Sequence[str], places: Sequence[int], path: epath.PathLike
) -> NumberedRow:
    line, cells = row
    if any(cells[len(header) :]):
        raise UserError(f"{path}, line {line}: more cells than the header has. Quote cells with separators.")
    return line, [cells[place] if place < len(cells) else "" for place in places]
