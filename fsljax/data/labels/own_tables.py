"""Recognises the two tables that fsljax writes itself: the labels of `fsljax label`, and `predict`'s answers.

Both have further columns, rows that give no class, and cells that were made safe for spreadsheets.
"""

import os

from fsljax.core.text import csv_text
from fsljax.data.labels.cell_table import CellTable, title_key
from fsljax.data.labels.errors import NoLabels
from fsljax.data.labels.finder import Finder

LABELS_TITLES = ("path", "label", "guess")
NO_CLASS = "no_class"  # The label of a photo that shows none of the classes.
_ANSWERS_TITLES = ("path", "label", "score", "status")
_STATUSES = {"ok", "unknown", "unreadable"}


def is_labels(table: CellTable) -> bool:
    """Returns whether a table has exactly the columns that `fsljax label` writes."""
    return sorted(map(title_key, table.titles)) == sorted(LABELS_TITLES)


def is_answers(table: CellTable) -> bool:
    """Returns whether `predict` wrote a table, which may have been corrected since."""
    if not set(_ANSWERS_TITLES) <= set(map(title_key, table.titles)):
        return False
    return not _STATUSES.isdisjoint(table.column(table.place("status")))


def labelled_rows(table: CellTable, finder: Finder) -> CellTable:
    """Returns only the paths and labels of one of the two tables, without the rows that give no class."""
    paths, labels = (map(unescaped, table.column(table.place(title))) for title in ("path", "label"))
    answers = is_answers(table)
    statuses = table.column(table.place("status")) if answers else [""] * len(table.rows)
    # Whoever types "unknown" over a guess means no class, unless the classifier has a class of that name.
    guessed = (table.column(place) for place in table.titled(["guess", title_key("runner_up")]))
    known_classes = {name.casefold() for column in guessed for name in column}
    unknown_is_no_class = answers and bool(known_classes) and "unknown" not in known_classes
    images = set(finder.tree.images())
    rows = []
    for (line, _), path, label, status in zip(table.rows, paths, labels, statuses, strict=True):
        if label in ("", NO_CLASS):
            continue
        if label.casefold() == "unknown" and (status == "unknown" or unknown_is_no_class):
            continue
        # A whole path leaves no doubt between a photo in the root and its namesake in a subfolder.
        inside = path.removeprefix("./")
        rows.append((line, [os.path.join(finder.root, inside) if inside in images else path, label]))
    if not rows:
        raise NoLabels(f"{table.path} gives no photo a class. Fill in some of its labels.")
    return CellTable(table.path, ["path", "label"], rows, table.unit)


def unescaped(cell: str) -> str:
    """Removes the apostrophe that `csv_text` puts before a formula."""
    return cell[1:] if cell.startswith("'") and csv_text(cell[1:]) == cell else cell
