"""Renders results as CSV, with a line for each row and shot, and one value in each column."""

import csv
import io
from collections.abc import Iterator, Sequence

from fsljax.core.text import csv_text
from fsljax.report.table.grouping import ResultGroup

_Record = dict[str, object]
_FROM_THE_ROW = (
    "way",
    "shot",
    "queries",
    "imbalance",
    "episodes",
    "disjoint",
    "transductive",
    "seen_in_training",
)


def as_csv(groups: Sequence[ResultGroup]) -> str:
    records = [record for group in groups for record in (*_measured(group), *_published(group))]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({title: _cell(value) for title, value in record.items()} for record in records)
    return text.getvalue().removesuffix("\n")


def _cell(value: object) -> object:
    if isinstance(value, str):
        return csv_text(value)
    return round(value, 4) if isinstance(value, float) else value


def _measured(group: ResultGroup) -> Iterator[_Record]:
    first = group.lines[0]
    for line in group.lines:
        for shot, cell in line.cells.items():
            row, gap = cell.entries[0].row, group.difference(line, shot)
            yield {
                **{name: row.get(name) for name in ("data", "split", "synthetic")},
                "data_fingerprint": group.fingerprint,
                "backbone": line.backbone.full,
                "method": line.method.full,
                **{name: row.get(name) for name in _FROM_THE_ROW},
                "training_seeds": cell.trainings,
                "episode_seeds": len({entry.protocol["seed"] for entry in cell.entries}),
                "accuracy": cell.accuracy,
                "ci95": cell.ci95 if cell.spread is None else None,
                "sd": cell.spread,
                "against_backbone": gap and first.backbone.full,
                "against_method": gap and first.method.full,
                "difference": gap and gap.mean,
                "difference_ci95": gap and gap.ci95,
                "paired": gap and gap.paired,
                "interval_over": gap and gap.over,
                "published_in": None,
                "published_accuracy": None,
                "published_margin": None,
            }


def _published(group: ResultGroup) -> Iterator[_Record]:
    """Yields the published figures. They have columns of their own, so that no script takes one for ours."""
    for published in group.published:
        for shot, figure in published.figures.items():
            yield {
                "data": published.data or group.data,
                "backbone": published.backbone,
                "method": published.method,
                "shot": shot,
                "published_in": published.source or "unstated",
                "published_accuracy": figure.mean,
                "published_margin": figure.margin,
            }
