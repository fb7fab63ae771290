"""`fsljax predict`."""

import argparse
import collections
import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.classifier import (
    add_classifier_parser,
    add_support,
    add_unlabelled_flag,
    check_classifier_flags,
    list_images,
    open_classifier,
)
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from fsljax.classifier import Classifier, Prediction
    from fsljax.classifier.candidates import Candidates
    from fsljax.classifier.inputs import ImageInput

logger = logging.getLogger(__name__)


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
    add("--sort-into", metavar="OUT", help="link or copy each image into OUT/CLASS/ or OUT/unknown/")
    add("--sync", action="store_true", help="make the saved classifier hold exactly what --support holds")
    add_unlabelled_flag(parser)
    parser.set_defaults(handler=_predict)


def _predict(args: argparse.Namespace) -> None:
    _check(args)
    process.keep_freed_memory()
    with process.without_collecting():
        from fsljax.classifier import sorting
        from fsljax.classifier.candidates import Candidates
        from fsljax.core import storage

    queries, unlabelled = list_images(args.queries), list_images(args.unlabelled)
    # The lock spans loading and saving, so that a second update of the file starts from this one's result.
    with storage.locked(args.save) if args.save else contextlib.nullcontext():
        classifier, support = open_classifier(args, [*args.queries, *args.unlabelled])
        if args.sync and support:
            logger.info("%s", classifier.sync(support, skip_unreadable=args.skip_unreadable))
            support = None
        add_support(classifier, support, args.skip_unreadable, unlabelled)
        if args.report and not classifier.photos:
            raise UserError("--report reviews the support photos, so it needs --support.")
        if args.save:
            classifier.save(args.save)
    predictions: list[Prediction] = []
    candidates = Candidates(classifier.fitted) if args.report else None
    if queries:
        for prediction in _write_predictions(classifier, queries, args.output, candidates):
            # Otherwise nothing is kept, so that memory does not grow with the queries.
            if args.report or args.sort_into:
                predictions.append(prediction)
    if args.sort_into:
        logger.info("%s", sorting.sort_into(args.sort_into, predictions))
    if args.report:
        classifier.report(args.report, queries, predictions, candidates)


def _write_predictions(
    classifier: "Classifier",
    queries: Sequence["ImageInput"],
    path: str | None,
    candidates: "Candidates | None",
) -> Iterator["Prediction"]:
    """Classifies the queries, writes the CSV to `path` or standard output, and yields each prediction."""
    from fsljax.classifier import prediction_table
    from fsljax.core import storage
    from fsljax.core.progress import progress

    statuses: collections.Counter[str] = collections.Counter()
    output = storage.writing(path, text=True) if path else contextlib.nullcontext(sys.stdout)
    with output as file, progress("Predicting", len(queries), "images") as advance:
        for prediction in classifier.stream(queries, advance=advance, candidates=candidates):
            if not statuses:  # The header waits for the first answer, so that an early error prints no table.
                file.write(prediction_table.HEADER)
            file.write(prediction_table.csv_line(prediction))
            statuses[prediction.status] += 1
            yield prediction
        if statuses.keys() == {"unreadable"}:  # Raising here leaves an earlier file at `path` as it was.
            raise UserError(
                "No query could be read, so nothing was classified. The reasons are listed above."
            )
    logger.info("%s.", ", ".join(f"{count:,} {status}" for status, count in statuses.most_common()))


def _check(args: argparse.Namespace) -> None:
    """Raises for every mistake in the flags that can be found before a backbone is loaded."""
    from fsljax.classifier import prediction_table, sorting
    from fsljax.core import storage
    from fsljax.report import page

    check_classifier_flags(args)
    if not (args.queries or args.save or args.report):
        raise UserError("Give the images to classify, or --save or --report.")
    if args.output and not args.queries:
        raise UserError("--output needs images to classify.")
    outputs = [storage.locate(path) for path in (args.output, args.save, args.report, args.sort_into) if path]
    if len(set(outputs)) < len(outputs):
        raise UserError("--output, --save, --report and --sort-into need different files.")
    if args.labels and storage.locate(args.labels) in outputs:
        raise UserError(
            f"{args.labels} holds the labels, so it cannot be an output too. Choose another name."
        )
    storage.check_replaceable(args.save, "classifier")
    if args.report:
        page.check_replaceable(args.report)
    prediction_table.check_replaceable(args.output)
    if args.sort_into is not None:
        if not args.queries:
            raise UserError("--sort-into needs images to classify.")
        sorting.check_destination(args.sort_into, args.queries, args.support)
    if args.sync and not (args.classifier and args.support):
        raise UserError("--sync makes a saved --classifier follow the folders of --support. Give both.")
