"""Turns stored results into tables with a line for each method and a column for each shot."""

from fsljax.report.table.entries import read_entries
from fsljax.report.table.formats import FORMATS
from fsljax.report.table.grouping import tabulate

__all__ = ["FORMATS", "read_entries", "tabulate"]
