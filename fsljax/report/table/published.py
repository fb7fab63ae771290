"""Holds the figures that papers report, which a table shows below the measured ones."""

from collections.abc import Iterable
from typing import NamedTuple

from fsljax.report.table.entries import ResultRow
from fsljax.report.table.model import Estimate


class PublishedRow(NamedTuple):
    """The accuracies that a paper reports for one method, by shot."""

    method: str
    source: str
    figures: dict[int | None, Estimate]
    backbone: str = ""
    data: str = ""  # The data set's name. It is empty where only one data set is in question.


def recorded_figures(rows: Iterable[ResultRow]) -> list[PublishedRow]:
    """Returns the published figures that runs of a paper's recipe store beside their own results."""
    found: list[PublishedRow] = []
    for row in rows:
        if not (published := row.get("published")):
            continue
        shot, figure = row["shot"], Estimate(published["accuracy"], margin=None)
        # One paper may report the same method for several backbones.
        for other in found:
            same_method = (other.method, other.source) == (row["method"], published["source"])
            if same_method and other.figures.setdefault(shot, figure) == figure:
                break
        else:
            found.append(PublishedRow(row["method"], published["source"], {shot: figure}))
    return found
