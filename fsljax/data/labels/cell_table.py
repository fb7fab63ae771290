"""The table of text cells into which every kind of label file is read."""

import dataclasses
import re
from collections.abc import Sequence

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import read_bytes
from fsljax.core.text import path_key
from fsljax.data.labels.errors import MissingColumn

NumberedRow = tuple[int, list[str]]  # The line's number, and its cells.


@dataclasses.dataclass(frozen=True)
class CellTable:
    """A table of text cells from any kind of file. A column's `place` is its index, counted from 0."""

    path: str
    titles: list[str]  # Empty strings where the file has no header.
    rows: list[NumberedRow]
    unit: str = "line"  # What messages call a row: "line", "row" or "entry".

    @classmethod
    def of_values(cls, path: epath.Path, titles: list[str], rows: Sequence[Sequence[object]]) -> "CellTable":
        """Builds a table from rows of any values, converting them to text and numbering the rows from 1."""
        numbered = [(number, [cell_text(cell) for cell in row]) for number, row in enumerate(rows, start=1)]
        return cls(str(path), titles, numbered, unit="entry")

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
        raise MissingColumn(f"{self.path} has no column {name!r}. {self.about_columns()}")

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
        raise UserError(
            f"{path} is not UTF-8 text. Save it as UTF-8, which Excel calls CSV UTF-8."
        ) from error


def is_number(cell: str) -> bool:
    """Returns whether a cell is a number, with a decimal point or a decimal comma."""
    return bool(re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", cell))


def title_key(title: str) -> str:
    """Normalises a column's title to its letters and digits, in lower case."""
    return re.sub(r"[\W_]", "", path_key(title).casefold())


def cell_text(cell: object) -> str:
    """Returns a value as the text of a cell. The items of a list are joined by semicolons."""
    if isinstance(cell, list):
        return ";".join(map(cell_text, cell))
    # pandas writes whole numbers as floats. A name such as "Model 2.0" keeps its ending.
    return "" if cell is None else re.sub(r"^(-?\d+)\.0$", r"\1", str(cell).strip())
