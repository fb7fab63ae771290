"""Stored results as tables of methods by shots."""

from fsljax.report.table.entries import read_entries
from fsljax.report.table.formats import FORMATS
from fsljax.report.table.grouping import tabulate

__all__ = ["FORMATS", "read_entries", "tabulate"]
