"""Writes predictions and suggestions as the rows of a CSV file."""

import csv
import io
import stat

from etils import epath

from fsljax.classifier.findings import Prediction, Suggestion
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import csv_text

HEADER = "path,label,score,status,guess,runner_up,runner_up_score\n"
_EARLIER_HEADER = "path,label,score,status\n"  # That of the files that release 0.2 wrote.


def check_replaceable(path: epath.PathLike | None) -> None:
    """Raises UserError if writing to `path` would replace anything but predictions that nobody corrected."""
    try:
        storage.check_replaceable(path, "predictions", start=HEADER)
    except UserError:
        storage.check_replaceable(path, "predictions", start=_EARLIER_HEADER)
    if path and (corrected := _first_corrected(path)) is not None:
        raise UserError(
            f"{path} has labels that were corrected by hand, such as that of {corrected}. Choose another "
            "name for the new answers, or remove it."
        )


def _first_corrected(path: epath.PathLike) -> str | None:
    """Returns the first photo in a file of predictions whose label is not the one that was written."""
    form, _ = storage.look_up(path) or (None, 0)
    if form != stat.S_IFREG or storage.files.standard_stream(path):
        return None
    with storage.reading(path) as file:
        for row in csv.DictReader(io.TextIOWrapper(file, "utf-8-sig", "replace", newline="")):
            label = row["label"] or ""
            written = row.get("guess", label) if row["status"] == "ok" else ""
            if row["path"] and label != written:
                return row["path"]
    return None


def csv_line(prediction: Prediction) -> str:
    """Returns a prediction's row. Its guess is the best class, even if the threshold has rejected it."""
    ranking = prediction.ranking
    guess = ranking[0][0] if ranking else prediction.label
    runner_up, runner_up_score = ranking[1] if len(ranking) > 1 else (None, None)
    return _line(
        prediction.path,
        prediction.label,
        prediction.score,
        prediction.status,
        guess,
        runner_up,
        runner_up_score,
    )


def suggestion_line(suggestion: Suggestion) -> str:
    return _line(suggestion.path, suggestion.guess, suggestion.score, suggestion.status)


def _line(*cells: str | float | None) -> str:
    line = io.StringIO()
    # The writer quotes a CR or LF in a name only if its own line terminator has that character.
    csv.writer(line, lineterminator="\r\n").writerow(
        csv_text(cell or "") if isinstance(cell, str | None) else f"{cell:.4f}" for cell in cells
    )
    return line.getvalue()[:-2] + "\n"
