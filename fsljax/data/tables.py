"""Text files as people and spreadsheets save them."""

import csv
import dataclasses
import io
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import read_bytes

SEPARATORS = ",;\t| "
Row = tuple[int, list[str]]  # The line's number, and its cells.


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells as text, from whatever kind of file."""

    path: str
    titles: list[str]  # Empty strings where the file has no header.
    rows: list[Row]
    unit: str = "line"  # What a row's number counts.

    def column(self, place: int) -> list[str]:
        return [cells[place] if place < len(cells) else "" for _, cells in self.rows]

    def titled(self, titles: Sequence[str]) -> list[int]:
        """The places of the columns with these titles, in the order given."""
        keys = [title_key(title) for title in self.titles]
        return [place for title in titles for place, key in enumerate(keys) if key == title]

    def name(self, place: int) -> str:
        """What a user can call the column."""
        title = self.titles[place]
        return title if title and self.titles.count(title) == 1 else str(place + 1)

    def place(self, name: str) -> int:
        if name in self.titles:
            return self.titles.index(name)
        if title_key(name) and (places := self.titled([title_key(name)])):
            return places[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.titles):
            return int(name) - 1
        raise UserError(f"{self.path} has no column {name!r}. {self.about_columns()}")

    def about_columns(self) -> str:
        names = [self.name(place) for place in range(len(self.titles))]
        return f"Its columns are {', '.join(names[:30])}{' and more' * (len(names) > 30)}."

    def where(self, index: int) -> str:
        return f"{self.path}, {self.unit} {self.rows[index][0]}"


def read_text(path: epath.PathLike) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def split_rows(text: str, separator: str, path: epath.PathLike, quoted: bool = True) -> list[Row]:
    """Cells are trimmed. Empty rows and comments are left out."""
    lines, quote = io.StringIO(text, newline=None), '"' if quoted else None
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith(("# ", "sep="))]


def read_table(path: epath.PathLike, columns: Mapping[str, Collection[str]]) -> list[Row] | None:
    """The rows below the header, cut to `columns`, each of which lists its other titles.

    The header tells the separator and where the table starts. None if no row is such a header.
    """
    text = read_text(path)
    top = "\n".join(text.lstrip()[:20_000].splitlines()[:30])
    for separator in SEPARATORS:
        for _, header in split_rows(top, separator, path):
            if places := _places(header, columns):
                rows = split_rows(text, separator, path)
                start = [cells for _, cells in rows].index(header)
                return [_cut(row, header, places, path) for row in rows[start:] if row[1] != header]
    return None


def path_key(name: str) -> str:
    """One spelling for a path, whether Windows, macOS or Linux wrote it."""
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")  # In any locale.
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").replace("\\", "/").removeprefix("./")


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", path_key(title).casefold())


def _places(header: Sequence[str], columns: Mapping[str, Collection[str]]) -> list[int] | None:
    titles = [title_key(cell) for cell in header]
    found = [
        [titles.index(title) for title in (name, *others) if title in titles]
        for name, others in columns.items()
    ]
    return [places[0] for places in found] if all(found) else None


def _cut(row: Row, header: Sequence[str], places: Sequence[int], path: epath.PathLike) -> Row:
    line, cells = row
    if any(cells[len(header) :]):
        raise UserError(f"{path}, line {line}: more cells than the header has. Quote cells with separators.")
    return line, [cells[place] if place < len(cells) else "" for place in places]
