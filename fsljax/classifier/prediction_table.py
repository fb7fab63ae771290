"""Writes predictions and suggestions as the rows of a CSV file."""

import csv
import io

from etils import epath

from fsljax.classifier.findings import Prediction, Suggestion
from fsljax.core import storage
from fsljax.core.text import csv_text

HEADER = "path,label,score,status\n"


def check_replaceable(path: epath.PathLike | None) -> None:
    """Raises UserError if writing to `path` would replace anything but earlier predictions."""
    storage.check_replaceable(path, "predictions", start=HEADER)


def csv_line(prediction: Prediction) -> str:
    return _line(prediction.path, prediction.label, prediction.score, prediction.status)


def suggestion_line(suggestion: Suggestion) -> str:
    return _line(suggestion.path, suggestion.guess, suggestion.score, suggestion.status)


def _line(path: str, label: str | None, score: float | None, status: str) -> str:
    line = io.StringIO()
    # The writer quotes a CR or LF in a name only if its own line terminator has that character.
    csv.writer(line, lineterminator="\r\n").writerow(
        [csv_text(path), csv_text(label or ""), "" if score is None else f"{score:.4f}", status]
    )
    return line.getvalue()[:-2] + "\n"
