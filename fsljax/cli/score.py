"""`fsljax score`."""

import argparse
from typing import TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.classifier import add_classifier_parser, check_classifier_flags, classifier_of
from fsljax.cli.layout import layout_of

if TYPE_CHECKING:
    from fsljax.classifier.scoring import Score

_CONFUSIONS = 20  # The number of confusions to print. The JSON file has all of them.


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = add_classifier_parser(commands, "score", "measure a classifier on labelled photos of your own")
    parser.add_argument("test", metavar="TEST", help="a folder of new photos for each class")
    parser.add_argument("--json", metavar="FILE", help="write the figures")
    parser.set_defaults(handler=_score)


def _score(args: argparse.Namespace) -> None:
    check_classifier_flags(args)
    process.keep_freed_memory()
    from fsljax.classifier.inputs import labelled
    from fsljax.core import storage

    storage.check_replaceable(args.json, "score")
    test = labelled(args.test, None, layout_of(args))
    score = classifier_of(args, [args.test]).score(test, skip_unreadable=args.skip_unreadable)
    if args.json:
        storage.write_json(args.json, {"kind": "score", **score.describe()})
    print(_text(score))


def _text(score: "Score") -> str:
    from fsljax.evaluation.results import markdown

    right, photos = score.counts
    low, high = score.interval
    weakest = sorted(score.classes.items(), key=lambda item: item[1][0] / item[1][1])
    parts = [
        f"Accuracy {score.accuracy:.1f}%: {right:,} of {photos:,} photos. "
        f"The 95% interval is {low:.1f} to {high:.1f}.",
        markdown(
            ["class", "right", "%"], [[name, f"{r} of {n}", f"{100 * r / n:.0f}"] for name, (r, n) in weakest]
        ),
    ]
    if confused := [[a, b or "(unknown)", str(n)] for a, b, n in score.confused[:_CONFUSIONS]]:
        parts.append(markdown(["class", "taken for", "photos"], confused))
    if refused := sum(count for _, answer, count in score.confused if answer is None):
        parts.append(f"An answer of `unknown` counts as wrong, and {refused:,} got it.")
    if score.strangers[1]:
        parts.append("{:,} of {:,} photos of other classes were answered `unknown`.".format(*score.strangers))
    if score.duplicates:
        parts.append(f"WARNING: copies or near copies of support photos: {len(score.duplicates):,}.")
    return "\n\n".join(parts)
