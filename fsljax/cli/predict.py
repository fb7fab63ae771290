"""`fsljax predict`."""

import argparse
import collections
import contextlib
import csv
import io
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.classifier import add_classifier_parser, add_support, check_classifier_flags, open_classifier
from fsljax.core.errors import UserError
from fsljax.core.text import csv_text

if TYPE_CHECKING:
    from fsljax.classifier import Classifier, Prediction
    from fsljax.classifier.inputs import ImageInput

logger = logging.getLogger(__name__)

_HEADER = "path,label,score,status"


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "classify your own photos from a few examples of each class"
    parser = add_classifier_parser(commands, "predict", about)
    add = parser.add_argument
    add("queries", nargs="*", metavar="QUERY", help="images, or folders of them")
    add("--output", metavar="FILE.csv", help="write the predictions here (default: standard output)")
    add("--save", metavar="FILE.npz", help="write the classifier")
    add(
        "--report", metavar="FILE.html", help="write a page that reviews the support and explains each answer"
    )
    parser.set_defaults(handler=_predict)


def _predict(args: argparse.Namespace) -> None:
    _check(args)
    process.keep_freed_memory()
    with process.without_collecting():
        from fsljax.classifier.inputs import each_image
        from fsljax.core import storage

    queries = [path for query in args.queries for path in each_image(query)]
    # The lock spans loading and saving, so that a second update of the file starts from this one's result.
    with storage.locked(args.save) if args.save else contextlib.nullcontext():
        classifier, support = open_classifier(args, args.queries)
        add_support(classifier, support, args.skip_unreadable)
        if args.save:
            classifier.save(args.save)
    predictions: list[Prediction] = []
    if queries:
        for prediction in _write_predictions(classifier, queries, args.output):
            if args.report:  # Otherwise nothing is kept, so that memory does not grow with the queries.
                predictions.append(prediction)
    if args.report:
        classifier.report(args.report, queries, predictions)


def _write_predictions(
    classifier: "Classifier", queries: Sequence["ImageInput"], path: str | None
) -> Iterator["Prediction"]:
    """Classifies the queries, writes the CSV to `path` or standard output, and yields each prediction."""
    from fsljax.core import storage
    from fsljax.core.progress import progress

    statuses: collections.Counter[str] = collections.Counter()
    output = storage.writing(path, text=True) if path else contextlib.nullcontext(sys.stdout)
    with output as file, progress("Predicting", len(queries), "images") as advance:
        for prediction in classifier.stream(queries, advance=advance):
            if not statuses:  # The header waits for the first answer, so that an early error prints no table.
                file.write(_HEADER + "\n")
            file.write(_csv_line(prediction))
            statuses[prediction.status] += 1
            yield prediction
        if statuses.keys() == {"unreadable"}:  # Raising here leaves an earlier file at `path` as it was.
            raise UserError(
                "No query could be read, so nothing was classified. The reasons are listed above."
            )
    logger.info("%s.", ", ".join(f"{count:,} {status}" for status, count in statuses.most_common()))


def _check(args: argparse.Namespace) -> None:
    """Raises for every mistake in the flags that can be found before a backbone is loaded."""
    from fsljax.core import storage
    from fsljax.report import page

    check_classifier_flags(args)
    if not (args.queries or args.save or args.report):
        raise UserError("Give the images to classify, or --save or --report.")
    if args.output and not args.queries:
        raise UserError("--output needs images to classify.")
    outputs = [storage.locate(path) for path in (args.output, args.save, args.report) if path]
    if len(set(outputs)) < len(outputs):
        raise UserError("--output, --save and --report need different files.")
    storage.check_replaceable(args.save, "classifier")
    if args.report:
        page.check_replaceable(args.report)
    storage.check_replaceable(args.output, "predictions", start=_HEADER + "\n")


def _csv_line(prediction: "Prediction") -> str:
    path, label = csv_text(prediction.path), csv_text(prediction.label or "")
    line = io.StringIO()
    # The writer quotes a CR or LF in a name only if its own line terminator has that character.
    csv.writer(line, lineterminator="\r\n").writerow(
        [path, label, f"{prediction.score:.4f}", prediction.status]
    )
    return line.getvalue()[:-2] + "\n"
