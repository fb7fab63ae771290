"""`fsljax score`."""

import argparse
from typing import TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.classifier import (
    add_classifier_parser,
    add_support,
    add_unlabelled_flag,
    check_classifier_flags,
    open_classifier,
)
from fsljax.cli.layout import layout_of
from fsljax.core.text import markdown_text

if TYPE_CHECKING:
    from fsljax.classifier.scoring import Score

_CONFUSIONS = 20  # The number of confusions to print. The JSON file has all of them.


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = add_classifier_parser(commands, "score", "measure a classifier on labelled photos of your own")
    parser.add_argument("test", metavar="TEST", help="a folder of new photos for each class")
    parser.add_argument("--json", metavar="FILE", help="write the figures")
    add_unlabelled_flag(parser)
    parser.set_defaults(handler=_score)


def _score(args: argparse.Namespace) -> None:
    check_classifier_flags(args)
    process.keep_freed_memory()
    from fsljax.classifier.inputs import labelled
    from fsljax.core import storage

    storage.check_replaceable(args.json, "score")
    classifier, support = open_classifier(args, [args.test, *args.unlabelled])
    # The test photos are listed before the support is embedded, so that a mistake in them costs no time.
    known = [*(classifier.classes if args.classifier else ()), *(support.classes if support else ())]
    test = labelled(args.test, None, layout_of(args), known=known)
    add_support(classifier, support, args.skip_unreadable, args.unlabelled)
    score = classifier.score(test, skip_unreadable=args.skip_unreadable)
    if args.json:
        storage.write_json(args.json, {"kind": "score", **score.describe()})
    print(_text(score))


def _text(score: "Score") -> str:
    from fsljax.core.columns import markdown_table

    right, photos = score.counts
    low, high = score.interval
    weakest = sorted(score.classes.items(), key=lambda item: item[1][0] / item[1][1])
    each_class = [[markdown_text(name), f"{r} of {n}", f"{100 * r / n:.0f}"] for name, (r, n) in weakest]
    confused = [
        [markdown_text(name), "(unknown)" if answer is None else markdown_text(answer), str(count)]
        for name, answer, count in score.confused[:_CONFUSIONS]
    ]
    parts = [
        f"Accuracy {score.accuracy:.1f}%: {right:,} of {photos:,} photos. "
        f"The 95% interval is {low:.1f} to {high:.1f}.",
        markdown_table(["class", "right", "%"], each_class),
    ]
    if confused:
        parts.append(markdown_table(["class", "taken for", "photos"], confused))
    if refused := sum(count for _, answer, count in score.confused if answer is None):
        parts.append(f"An answer of `unknown` counts as wrong, and {refused:,} got it.")
    if score.strangers[1]:
        parts.append("{:,} of {:,} photos of other classes were answered `unknown`.".format(*score.strangers))
    if score.duplicates:
        parts.append(f"WARNING: copies or near copies of support photos: {len(score.duplicates):,}.")
    return "\n\n".join(parts)
