"""Writes predictions as the rows of a CSV file."""

import csv
import io

from etils import epath

from fsljax.classifier.findings import Prediction
from fsljax.core import storage
from fsljax.core.text import csv_text

HEADER = "path,label,score,status\n"


def check_replaceable(path: epath.PathLike | None) -> None:
    """Raises UserError if writing to `path` would replace anything but earlier predictions."""
    storage.check_replaceable(path, "predictions", start=HEADER)


def csv_line(prediction: Prediction) -> str:
    path, label = csv_text(prediction.path), csv_text(prediction.label or "")
    line = io.StringIO()
    # The writer quotes a CR or LF in a name only if its own line terminator has that character.
    csv.writer(line, lineterminator="\r\n").writerow(
        [path, label, f"{prediction.score:.4f}", prediction.status]
    )
    return line.getvalue()[:-2] + "\n"
