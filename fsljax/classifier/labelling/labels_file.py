"""Keeps the labels of a pile in a CSV file, which is saved whole at each change."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import csv_text, path_key
from fsljax.data.labels import delimited
from fsljax.data.labels.cell_table import title_key
from fsljax.data.labels.own_tables import LABELS_TITLES, unescaped

_LONGEST_NAME = 200
UNWRITABLE = re.compile(r"[\0-\x1f\ud800-\udfff]")  # Control characters, and bytes that are not UTF-8.


class LabelRow(NamedTuple):
    label: str
    guess: str = ""  # What the classifier answered before the photo was labelled, if it was asked.


class LabelsFile:
    """A table with the columns path, label and guess. Its rows are in the order of labelling."""

    def __init__(self, path: epath.PathLike) -> None:
        storage.files.check_names_a_file(path)
        self.path = storage.locate(path)
        if self.path.suffix.lower() != ".csv":
            raise UserError(f"The name of the labels' file must end in .csv, unlike {path}.")
        self.rows: Mapping[str, LabelRow] = {}  # By the photo's path from the pile. It is never mutated.
        self._content = b""  # The file as it was last read or written.
        with self.editing():
            if not self._content:  # Writing now shows at once whether the file can be written.
                self._write({})

    def refresh(self) -> None:
        """Reads the rows again if another program has saved the file. A missing or empty file loses none."""
        content = storage.read_bytes(self.path) if storage.exists(self.path) else b""
        if content and content != self._content:
            self.rows, self._content = self._parse(), content

    @contextlib.contextmanager
    def editing(self) -> Iterator[dict[str, LabelRow]]:
        """Yields the rows as the file has them now, and then saves them if they were changed.

        Reading the file again under a lock keeps what another program has saved in the meantime.
        """
        with storage.locked(self.path):
            self.refresh()
            rows = dict(self.rows)
            yield rows
            if rows != self.rows:
                self._write(rows)

    def _parse(self) -> dict[str, LabelRow]:
        table = delimited.read_titled(self.path, ["path"])
        titles = sorted(map(title_key, table.titles))
        extra_cells = any(any(cells[len(titles) :]) for _, cells in table.rows)
        if titles not in (["label", "path"], sorted(LABELS_TITLES)) or extra_cells:
            raise UserError(
                f"{self.path} must have just the columns path and label, and optionally guess, since saving "
                "would drop any others. Remove those, or give --labels another name."
            )
        paths, labels = (table.column(table.place(title)) for title in ("path", "label"))
        guesses = table.column(table.place("guess")) if "guess" in titles else [""] * len(paths)
        rows: dict[str, LabelRow] = {}
        for index, (path, label, guess) in enumerate(zip(paths, labels, guesses, strict=True)):
            row = LabelRow(_tidy(label), _tidy(guess))
            if row.label and rows.setdefault(unescaped(path).removeprefix("./"), row).label != row.label:
                raise UserError(f"{table.where(index)}: {path} already has another label. Keep one row.")
        return rows

    def _write(self, rows: dict[str, LabelRow]) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(LABELS_TITLES)
        for path, row in rows.items():
            # Behind "./", a path is still a path, but no formula or comment, and keeps its leading spaces.
            safe = f"./{path}" if re.match(r"[\s=+@#'-]|sep=", path) else path
            writer.writerow([safe, csv_text(row.label), csv_text(row.guess)])
        content = text.getvalue().encode()
        storage.write_bytes(self.path, content)
        self.rows, self._content = rows, content


def class_name(typed: str) -> str:
    """Returns a class's name as it will be read back from the file, or raises UserError if it is none."""
    line = " ".join(typed.split())
    name = "" if UNWRITABLE.search(line) else _tidy(line)
    if not 0 < len(name) <= _LONGEST_NAME:
        raise UserError(f"A class needs a name of 1 to {_LONGEST_NAME} ordinary characters.")
    return name


def _tidy(label: str) -> str:
    return unescaped(path_key(label.strip()).strip("/ "))
