"""Reads the sheets of an Excel workbook as tables. A path such as `labels.xlsx#Spring` names one sheet."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.downloads import check_download
from fsljax.data.labels import delimited
from fsljax.data.labels.cell_table import CellTable, cell_text
from fsljax.data.labels.errors import NoLabels
from fsljax.data.labels.finder import Finder
from fsljax.data.layout import Layout

if TYPE_CHECKING:
    import openpyxl

SUFFIXES = (".xlsx", ".xlsm")


def file_and_sheet(name: str) -> tuple[str, str]:
    """Splits `labels.xlsx#Spring` into the file and the sheet. Any other name is a file, with no sheet."""
    match = re.fullmatch(r"(.*?\.xls[xm])#([^/]+)", name, re.IGNORECASE)
    return (match[1], match[2]) if match else (name, "")


def sheets(path: epath.Path) -> list[str]:
    """Returns the names of the sheets that are not hidden."""
    with _opened(path) as book:
        return _visible(book)


def read(path: epath.Path, finder: Finder, layout: Layout) -> CellTable:
    """Reads the sheet that `path` names, or else the first. A formula gives the value that was last saved."""
    file, name = file_and_sheet(str(path))
    with _opened(epath.Path(file)) as book:
        if name and name not in book.sheetnames:
            raise UserError(f"{file} has no sheet {name!r}. Its sheets are {', '.join(book.sheetnames)}.")
        sheet = book[name or _visible(book)[0]]
        sheet.reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
        rows = [(number, list(map(cell_text, row))) for number, row in enumerate(sheet.values, start=1)]
    titles, rows = delimited.split_header([row for row in rows if any(row[1])], finder, layout)
    return CellTable(str(path), titles or [""] * delimited.usual_width(rows), rows, unit="row")


def _visible(book: "openpyxl.Workbook") -> list[str]:
    return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


@contextlib.contextmanager
def _opened(path: epath.Path) -> Iterator["openpyxl.Workbook"]:
    try:
        import openpyxl
    except ImportError as error:
        raise NoLabels(
            f"{path} needs an extra: pip install 'fsljax[excel]'. Or save the sheet as a CSV file."
        ) from error
    check_download(path)
    with storage.reading(path) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns of styles and extensions, which hold no labels.
        try:
            yield openpyxl.load_workbook(stream, read_only=True, data_only=True)
        except (UserError, MemoryError):
            raise
        except Exception as error:  # A damaged workbook can raise nearly anything.
            raise UserError(
                f"{path} is damaged, has a password, or is not a workbook ({error}). "
                "Save the sheet again, or as a CSV file."
            ) from error
