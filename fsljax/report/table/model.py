"""The content of a table of results, which each renderer writes in its own format."""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Estimate:
    """An accuracy in percent, or a difference between two. The caption or a note says what `margin` is."""

    mean: float
    margin: float | None
    signed: bool = False
    best: bool = False
    mark: str = ""  # The letter of the note that applies to this figure in place of the caption.

    @property
    def mean_text(self) -> str:
        return f"{self.mean:+z.2f}" if self.signed else f"{self.mean:.2f}"

    def __str__(self) -> str:
        return self.mean_text if self.margin is None else f"{self.mean_text} ± {self.margin:.2f}"


class TableRow(NamedTuple):
    """A row's names, and its figures by shot. A shot has an accuracy, and perhaps a difference."""

    names: list[str]
    figures: list[list[Estimate | None]]
    source: str = ""  # Where a published row's figures come from.

    def with_remark(self, remark: str) -> "TableRow":
        """Returns the row with a remark in brackets after its last name."""
        return self._replace(names=[*self.names[:-1], f"{self.names[-1]} ({remark})"]) if remark else self


@dataclasses.dataclass(frozen=True)
class ResultsTable:
    """A table with its caption and notes. All of its text is plain, and is escaped by the renderers."""

    caption: str
    name_titles: list[str]  # The titles of the columns that name a row, such as "method".
    shots: list[str]
    difference_title: str | None  # If it is given, each shot has a second column, of differences.
    measured: list[TableRow]
    published: list[TableRow]
    notes: list[str]

    @property
    def header(self) -> list[str]:
        """The title of every column, for formats whose header is a single row."""
        differences = [self.difference_title] if self.difference_title else []
        return [*self.name_titles, *(title for shot in self.shots for title in (shot, *differences))]

    @property
    def marked_rows(self) -> list[TableRow]:
        """All rows, with each published one named as such, for formats that have no heading above those."""
        marked = (row.with_remark(f"published: {row.source}".removesuffix(": ")) for row in self.published)
        return [*self.measured, *marked]
