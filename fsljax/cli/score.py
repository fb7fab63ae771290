"""`fsljax score`."""

import argparse
import itertools
import logging
import time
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
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from fsljax.classifier import Classifier
    from fsljax.classifier.comparison import ScoredChoice
    from fsljax.data.dataset import ImageSet

logger = logging.getLogger(__name__)

_COMPARED = "quality", "backbone", "method"  # The flags that take several values.


def add_parser(commands: argparse._SubParsersAction) -> None:
    parser = add_classifier_parser(commands, "score", "measure a classifier on labelled photos of your own")
    parser.epilog = "To compare on the same photos, give --method, --backbone or --quality as A,B."
    parser.add_argument("test", metavar="TEST", help="a folder of new photos for each class")
    parser.add_argument("--json", metavar="FILE", help="write the figures")
    add_unlabelled_flag(parser)
    parser.set_defaults(handler=_score)


def _score(args: argparse.Namespace) -> None:
    check_classifier_flags(args)
    process.keep_freed_memory()
    from fsljax.classifier.inputs import labelled
    from fsljax.core import storage
    from fsljax.report.scores import comparison_text, score_text

    storage.check_replaceable(args.json, "score")
    # Every classifier is opened and the test photos are listed before any support is embedded, so that a
    # mistake costs no time.
    rows = _flags_of_each_row(args)
    opened = [open_classifier(flags, [args.test, *args.unlabelled]) for flags in rows]
    classifier, support = opened[0]
    known = [*(classifier.classes if args.classifier else ()), *(support.classes if support else ())]
    test = labelled(args.test, None, layout_of(args), known=known)
    choices = []
    for number, flags in enumerate(rows, 1):
        if len(rows) > 1:
            logger.info("Classifier %d of %d.", number, len(rows))
        classifier, support = opened.pop(0)  # This frees the one before.
        choices.append(_measure(flags, classifier, support, test))
    first = choices[0]
    if len(choices) == 1:
        figures, text = first.score.describe(), score_text(first.score)
    else:
        figures, text = {"results": [choice.describe(first) for choice in choices]}, comparison_text(choices)
    if args.json:
        storage.write_json(args.json, {"kind": "score", **figures})
    print(text)


def _flags_of_each_row(args: argparse.Namespace) -> list[argparse.Namespace]:
    """Returns a copy of the flags for each combination of the values that are separated by commas."""
    from fsljax.core import storage

    def values(flag: str) -> list[str | None]:
        text = getattr(args, flag)
        if not text or "," not in text or (flag == "backbone" and storage.exists(storage.locate(text))):
            return [text]  # A path may have a comma of its own.
        if not (items := [item.strip() for item in text.split(",") if item.strip()]):
            raise UserError(f"--{flag} names nothing. Give one value, or several as A,B.")
        return [*dict.fromkeys(items)]

    return [
        argparse.Namespace(**vars(args) | dict(zip(_COMPARED, chosen, strict=True)))
        for chosen in itertools.product(*map(values, _COMPARED))
    ]


def _measure(
    flags: argparse.Namespace, classifier: "Classifier", support: "ImageSet | None", test: "ImageSet"
) -> "ScoredChoice":
    """Fits the classifier and scores it, and times both."""
    from fsljax.classifier.comparison import ScoredChoice

    start = time.perf_counter()
    add_support(classifier, support, flags.skip_unreadable, flags.unlabelled)
    fitted = time.perf_counter()
    score = classifier.score(test, skip_unreadable=flags.skip_unreadable)
    settings = {
        "method": flags.method or classifier.method.text,
        "backbone": flags.backbone or str(classifier.source),
    }
    return ScoredChoice(
        settings={"quality": flags.quality, **settings} if flags.quality else settings,
        score=score,
        fit_seconds=fitted - start,
        score_seconds=time.perf_counter() - fitted,
    )
