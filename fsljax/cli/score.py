"""`fsljax score`."""

import argparse
import itertools
import logging
import time
from typing import TYPE_CHECKING, NamedTuple

from fsljax.cli import process
from fsljax.cli.classifier import (
    add_classifier_parser,
    add_support,
    add_unlabelled_flag,
    check_classifier_flags,
    list_images,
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


class _Contender(NamedTuple):
    """One row of the comparison, before it is fitted."""

    flags: argparse.Namespace
    classifier: "Classifier"
    support: "ImageSet | None"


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
    unlabelled, rows = list_images(args.unlabelled), _open_rows(args)
    known = [*(rows[0].classifier.classes if args.classifier else ())]
    known += rows[0].support.classes if rows[0].support else ()
    test = labelled(args.test, None, layout_of(args), known=known)
    choices, count = [], len(rows)
    for number in range(1, count + 1):
        if count > 1:
            logger.info("Classifier %d of %d.", number, count)
        choices.append(_measure(rows.pop(0), unlabelled, test))  # Each is freed when it has been measured.
    first = choices[0]
    if len(choices) == 1:
        figures, text = first.score.describe(), score_text(first.score)
    else:
        figures, text = {"results": [choice.describe(first) for choice in choices]}, comparison_text(choices)
    if args.json:
        storage.write_json(args.json, {"kind": "score", **figures})
    print(text)


def _open_rows(args: argparse.Namespace) -> list[_Contender]:
    """Opens a classifier for each combination of the compared values.

    A combination that cannot work, such as the best quality with `tune`, is left out, unless that would leave
    one of its values without any row.
    """
    from fsljax.classifier.pile import check_learns_from_pile

    rows, refused = [], []
    for flags in _flags_of_each_row(args):
        try:
            classifier, support = open_classifier(flags, [args.test, *args.unlabelled])
            if args.unlabelled:
                check_learns_from_pile(classifier.method)
            rows.append(_Contender(flags, classifier, support))
        except UserError as error:
            refused.append((flags, error))
    covered = {value for row in rows for value in _compared(row.flags).items()}
    for flags, cause in refused:
        if not rows or not _compared(flags).items() <= covered:
            raise cause
    for flags, cause in refused:
        logger.warning("There is no row for %s. %s", " with ".join(_compared(flags).values()), cause)
    return rows


def _compared(flags: argparse.Namespace) -> dict[str, str]:
    return {flag: value for flag in _COMPARED if (value := getattr(flags, flag))}


def _flags_of_each_row(args: argparse.Namespace) -> list[argparse.Namespace]:
    """Returns a copy of the flags for each combination. Only the methods that need `--base` get it."""
    from fsljax.features.method import parse_method

    rows = [
        argparse.Namespace(**vars(args) | dict(zip(_COMPARED, chosen, strict=True)))
        for chosen in itertools.product(*(_values(flag, getattr(args, flag)) for flag in _COMPARED))
    ]
    without_bank = [row for row in rows if row.method and not parse_method(row.method).needs.bank]
    if len(without_bank) < len(rows):
        for row in without_bank:
            row.base = None
    return rows


def _values(flag: str, text: str | None) -> list[str | None]:
    """Splits a flag's text at its commas, unless they belong to a path or to a method's setting."""
    from fsljax.core import storage

    if not text or "," not in text or (flag == "backbone" and storage.exists(storage.locate(text))):
        return [text]
    if not (items := [item.strip() for item in text.split(",") if item.strip()]):
        raise UserError(f"--{flag} names nothing. Give one value, or several as A,B.")
    if flag == "method" and not all(map(_is_method, items)) and _is_method(text):
        return [text]
    return [*dict.fromkeys(items)]


def _is_method(text: str) -> bool:
    from fsljax.features.method import parse_method

    try:
        parse_method(text)
    except UserError:
        return False
    return True


def _measure(row: _Contender, unlabelled: list[str], test: "ImageSet") -> "ScoredChoice":
    """Fits the classifier and scores it, and times both."""
    from fsljax.classifier.comparison import ScoredChoice

    flags, classifier, support = row
    start = time.perf_counter()
    add_support(classifier, support, flags.skip_unreadable, unlabelled)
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
