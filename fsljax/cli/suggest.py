"""`fsljax suggest`."""

import argparse
import contextlib
import logging
import sys

from fsljax.cli import process
from fsljax.cli.classifier import (
    add_classifier_parser,
    add_support,
    check_classifier_flags,
    list_images,
    open_classifier,
)

logger = logging.getLogger(__name__)

_HEADER = "path,guess,score,status\n"


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = add_classifier_parser(commands, "suggest", "list the photos that are most worth labelling next")
    add = parser.add_argument
    add("pile", nargs="+", metavar="PILE", help="unlabelled images, or folders of them")
    add("--count", default="20", metavar="N", help="how many photos to suggest (default: 20)")
    add("--output", metavar="FILE.csv", help="write the list here (default: standard output)")
    parser.set_defaults(handler=_suggest)


def _suggest(args: argparse.Namespace) -> None:
    from fsljax.core import settings, storage

    count = settings.convert("--count", args.count, settings.Count)
    has_labels = any(
        flag is not None for flag in (args.support, args.classifier, args.classes, args.descriptions)
    )
    if has_labels:
        check_classifier_flags(args)
    storage.check_replaceable(args.output, "suggestions", start=_HEADER)
    process.keep_freed_memory()
    from fsljax.classifier.prediction_table import suggestion_line

    pile = list_images(args.pile)
    classifier, support = open_classifier(args, args.pile)
    if has_labels:
        add_support(classifier, support, args.skip_unreadable)
    suggestions = classifier.suggest(pile, count)
    with (
        storage.writing(args.output, text=True) if args.output else contextlib.nullcontext(sys.stdout) as file
    ):
        file.write(_HEADER + "".join(map(suggestion_line, suggestions)))
    if len(suggestions) < count:
        logger.info("There are only %d: the other images are labelled, copies or blank.", len(suggestions))
    if unknown := sum(suggestion.status == "unknown" for suggestion in suggestions):
        logger.info("Suggestions that look like no known class, which are listed last: %d.", unknown)
