"""Reads published figures from a user's CSV file, and puts them beside the results that they belong with."""

import dataclasses
import logging
import re
from collections.abc import Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.labels import delimited
from fsljax.data.labels.cell_table import CellTable, title_key
from fsljax.report.table.grouping import ResultGroup
from fsljax.report.table.model import Estimate
from fsljax.report.table.published import PublishedRow

logger = logging.getLogger(__name__)

_TITLES = {
    "method": ("method", "methods", "name", "model"),
    "backbone": ("backbone", "architecture", "network"),
    "source": ("source", "reference", "paper", "citation", "venue"),
    "data": ("data", "dataset", "benchmark"),
}
_NUMBER = r"(\d+(?:[.,]\d+)?|[.,]\d+)\s*%?"
_FIGURE = re.compile(rf"{_NUMBER}(?:\s*(?:±|\+/?-|\$?\\pm\$?)\s*{_NUMBER})?")
_NO_FIGURE = {"", "na", "nan", "null", "none"}  # In `title_key`'s form, which drops dashes.
_EXAMPLE = "method,backbone,1-shot,5-shot,source"


def read_published(path: epath.PathLike) -> list[PublishedRow]:
    """Reads a file with a `method` column and a column for each shot, whose cells are like `69.3 ± 0.5`."""
    table = delimited.read_titled(storage.locate(path), _TITLES["method"])
    places = {name: next(iter(table.titled(titles)), None) for name, titles in _TITLES.items()}
    shots = _shot_columns(table)
    if places["method"] is None or not shots or not table.rows:
        raise UserError(f"{path} needs a header such as {_EXAMPLE}, and below it a row for each method.")
    if unused := [t for at, t in enumerate(table.titles) if t and at not in [*places.values(), *shots]]:
        logger.warning("These columns of %s are not used: %s.", path, ", ".join(unused))
    rows = []
    for index, (_, cells) in enumerate(table.rows):
        if any(cells[len(table.titles) :]):
            raise UserError(f"{table.where(index)}: more cells than the header has. Quote cells with commas.")
        cells = [" ".join(cell.split()) for cell in cells] + [""] * len(table.titles)
        texts = {name: "" if place is None else cells[place] for name, place in places.items()}
        figures = {shot: _figure(cells[place], table.where(index)) for place, shot in shots.items()}
        if any(figures.values()):
            if not texts["method"]:
                raise UserError(f"{table.where(index)}: the method's name is missing.")
            rows.append(PublishedRow(**texts, figures={shot: own for shot, own in figures.items() if own}))
    return rows


def with_published(
    groups: Sequence[ResultGroup], rows: Sequence[PublishedRow], origin: str
) -> list[ResultGroup]:
    """Adds each row to the groups of its data set. `origin` says where the rows are from, for messages."""
    sets = list(dict.fromkeys(group.data for group in groups))
    measured = len({group.fingerprint for group in groups})
    if measured > 1 and not all(row.data for row in rows):
        raise UserError(
            f"The results are on several data sets, so {origin} needs a `data` column that names one in each "
            f"row: {abbreviate(sets)}."
        )
    # A folder is seldom named exactly like its benchmark, and with one of each there is nothing to match.
    match_names = measured > 1 or len({title_key(row.data) for row in rows if row.data}) > 1
    result, added = [], 0
    for group in groups:
        own = list(group.published)
        for row in rows:
            if match_names and row.data and title_key(row.data) != title_key(group.data):
                continue
            if figures := {shot: row.figures[shot] for shot in group.shots if shot in row.figures}:
                added += 1
                if not any(
                    (other.source, other.figures) == (row.source, figures) for other in group.published
                ):
                    own.append(row._replace(figures=figures))
        result.append(dataclasses.replace(group, published=own))
    if not added:
        raise UserError(
            f"{origin} has no figure for the shots and data of these results: {abbreviate(sets)}."
        )
    return result


def _shot_columns(table: CellTable) -> dict[int, int | None]:
    """Returns the shot of each column that has a title such as `5-shot`, by the column's index."""
    shots: dict[int, int | None] = {}
    for place, title in enumerate(table.titles):
        if match := re.search(r"(?i)(\d+|variable)[\W_]*shots?(?![a-z])", title):
            shot = int(match[1]) if match[1].isdecimal() else None
            if shot in shots.values():
                raise UserError(f"{table.path} has two columns for {match[0]}. Write one, as in 69.3 ± 0.5.")
            shots[place] = shot
    return shots


def _figure(cell: str, where: str) -> Estimate | None:
    if title_key(cell) in _NO_FIGURE:
        return None
    if match := _FIGURE.fullmatch(cell):
        mean, *margin = (float(number.replace(",", ".")) for number in match.groups() if number)
        if 1 < mean <= 100:  # A smaller number is far more likely a fraction than a percentage.
            return Estimate(mean, margin[0] if margin else None)
    raise UserError(f"{where}: {cell!r} is not an accuracy in %. Write it as 69.28 or 69.28 ± 0.49.")
