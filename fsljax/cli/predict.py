"""`fsljax predict`."""

import argparse
import collections
import contextlib
import csv
import io
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.classifier import add_classifier_parser, check_classifier_flags, classifier_of
from fsljax.core.errors import UserError
from fsljax.core.text import csv_text

if TYPE_CHECKING:
    from fsljax.classifier import Prediction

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
        from fsljax.core.progress import progress

    queries = [path for query in args.queries for path in each_image(query)]
    classifier = classifier_of(args, args.queries)
    if args.save:
        classifier.save(args.save)
    if not queries:
        if args.report:
            classifier.report(args.report)
        return
    with _output(args.output) as file, progress("Predicting", len(queries), "images") as advance:
        statuses: collections.Counter[str] = collections.Counter()

        def answers() -> Iterator["Prediction"]:
            for answer in _written(classifier.stream(queries), file):
                statuses[answer.status] += 1
                advance(1)
                yield answer

        if args.report:
            classifier.report(args.report, queries, answers())
        else:
            collections.deque(answers(), maxlen=0)  # Runs the generator, which writes the CSV.
    logger.info(
        "%s.", ", ".join(f"{count:,} {status}" for status, count in statuses.most_common()) or "Stopped"
    )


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


def _output(path: str | None) -> contextlib.AbstractContextManager[IO[str]]:
    from fsljax.core import storage

    return storage.writing(path, text=True) if path else contextlib.nullcontext(sys.stdout)


def _written(answers: Iterable["Prediction"], file: IO[str]) -> Iterator["Prediction"]:
    """Writes each prediction to `file` as a line of CSV, and then yields it."""
    for index, answer in enumerate(answers):
        if not index:  # The header waits for the first answer, so that an early error prints no table.
            file.write(_HEADER + "\n")
        row = csv_text(answer.path), csv_text(answer.label or ""), f"{answer.score:.4f}", answer.status
        line = io.StringIO()
        # The writer quotes a CR or LF in a name only if its own line terminator has that character.
        csv.writer(line, lineterminator="\r\n").writerow(row)
        file.write(line.getvalue()[:-2] + "\n")
        yield answer
