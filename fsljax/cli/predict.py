"""`fsljax predict`."""

import argparse
import collections
import contextlib
import csv
import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.evaluate import HelpWithMethods
from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from fsljax.classifier import Classifier, Prediction

logger = logging.getLogger(__name__)

_HEADER = "path,label,score,status"


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "classify your own photos from a few examples of each class"
    parser = commands.add_parser("predict", help=about, description=about, add_help=False)
    add = parser.add_argument
    add("-h", "--help", action=HelpWithMethods, nargs=0, help="show this, and the methods")
    add("queries", nargs="*", metavar="QUERY", help="images, or folders of them")
    add("--support", metavar="DIR", help="a folder of example photos for each class")
    add("--classifier", metavar="FILE", help="start from a saved classifier; --support then adds to it")
    add(
        "--backbone",
        metavar="B",
        help="a run, weights or a Hugging Face name (default: facebook/dinov2-small)",
    )
    add("--method", metavar="M", help="default: whole, which is proto on all of the picture")
    add("--image-size", metavar="PX", help="default: the backbone's own")
    add("--base", metavar="DATA", help="images or features for the bank of a method that needs one")
    add("--threshold", metavar="T", help="answer `unknown` below this score; or auto, or off (the default)")
    add("--output", metavar="FILE.csv", help="default: standard output")
    add("--save", metavar="FILE.npz", help="write the classifier")
    add(
        "--report", metavar="FILE.html", help="write a page that reviews the support and explains each answer"
    )
    add("--skip-unreadable", action="store_true", help="leave out support photos that cannot be read")
    add("--transductive", action="store_true", help="allow a method whose answers depend on each other")
    add_layout_flags(parser)
    parser.set_defaults(handler=_predict)


def _predict(args: argparse.Namespace) -> None:
    _check(args)
    process.keep_freed_memory()
    from fsljax.classifier.inputs import each_image
    from fsljax.core.progress import progress

    queries = [path for query in args.queries for path in each_image(query)]
    classifier = _classifier(args)
    if args.save:
        classifier.save(args.save)
    if not queries:
        return classifier.report(args.report) if args.report else None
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
            collections.deque(answers(), maxlen=0)
    logger.info(
        "%s.", ", ".join(f"{count:,} {status}" for status, count in statuses.most_common()) or "Stopped"
    )


def _check(args: argparse.Namespace) -> None:
    """All that can be refused before a backbone is loaded."""
    from fsljax.core import storage
    from fsljax.report import page

    if args.support is None and args.classifier is None:
        raise UserError(
            "Give --support DIR, with a folder of photos for each class, or a saved --classifier."
        )
    if not (args.queries or args.save or args.report):
        raise UserError("Give the images to classify, or --save or --report.")
    if args.output and not args.queries:
        raise UserError("--output needs images to classify.")
    for flag in "method", "image_size", "base":
        if args.classifier and getattr(args, flag):
            raise UserError(
                f"A saved classifier has its own --{flag.replace('_', '-')}. Fit again to change it."
            )
    if args.support is not None and not (args.support and storage.is_dir(args.support)):
        raise UserError(f"There is no folder {args.support}. --support needs a folder for each class.")
    outputs = [storage.locate(path) for path in (args.output, args.save, args.report) if path]
    if len(set(outputs)) < len(outputs):
        raise UserError("--output, --save and --report need different files.")
    storage.check_replaceable(args.save, "classifier")
    if args.report:
        page.check_replaceable(args.report)
    storage.check_replaceable(args.output, "predictions", start=_HEADER + "\n")


def _classifier(args: argparse.Namespace) -> "Classifier":
    from fsljax.classifier import Classifier
    from fsljax.classifier.inputs import labelled
    from fsljax.core import settings

    support = args.support and labelled(args.support, None, layout_of(args), args.queries)
    if args.classifier is not None:
        classifier = Classifier.load(args.classifier, args.backbone)
        if args.threshold is not None:
            classifier.threshold = args.threshold
    else:
        given = {
            name: getattr(args, name) for name in ("backbone", "method", "threshold", "base", "transductive")
        }
        size = args.image_size and settings.convert("--image-size", args.image_size, settings.Count)
        classifier = Classifier(**{k: v for k, v in given.items() if v is not None}, image_size=size)
    if support:
        classifier.learn(support, args.skip_unreadable)
    logger.info("%d classes, from %d photos.", len(classifier.classes), len(classifier.photos))
    return classifier


def _output(path: str | None) -> contextlib.AbstractContextManager[IO[str]]:
    from fsljax.core import storage

    return storage.writing(path, text=True) if path else contextlib.nullcontext(sys.stdout)


def _written(answers: Iterable["Prediction"], file: IO[str]) -> Iterator["Prediction"]:
    for index, answer in enumerate(answers):
        if not index:  # Not sooner, so that a refusal prints no table.
            file.write(_HEADER + "\n")
        # The writer quotes only the line ends that it uses itself, so it is given both.
        row = _text(answer.path), _text(answer.label or ""), f"{answer.score:.4f}", answer.status
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(row)
        file.write(line.getvalue()[:-2] + "\n")
        yield answer


def _text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return "'" + cell if re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"-\d+", cell) else cell
