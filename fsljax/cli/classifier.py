"""The flags that say which classifier to use, for `predict`, `score`, `suggest` and `label`."""

import argparse
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fsljax.cli import process
from fsljax.cli.evaluate import HelpWithMethods
from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from fsljax.classifier import Classifier
    from fsljax.data.dataset import ImageSet

logger = logging.getLogger(__name__)


def add_classifier_parser(
    commands: argparse._SubParsersAction, name: str, about: str
) -> argparse.ArgumentParser:
    """Adds a command that has the flags for choosing a classifier, and returns its parser."""
    parser = commands.add_parser(name, help=about, description=about, add_help=False)
    add = parser.add_argument
    add("-h", "--help", action=HelpWithMethods, nargs=0, help="show this, and the methods")
    add("--support", metavar="DIR", help="a folder of example photos for each class")
    add("--classifier", metavar="FILE", help="start from a saved classifier; --support then adds to it")
    add(
        "--quality",
        metavar="fast|best",
        type=str.lower,
        help="best takes two backbones and learns from the class names too, and is slower (default: fast)",
    )
    add("--classes", metavar="A,B", help="classes that are known by name, and need no photos")
    add(
        "--descriptions", metavar="FILE.csv", help="columns class,description, in place of the folders' names"
    )
    add(
        "--backbone",
        metavar="B",
        help="a run, weights or a Hugging Face name (default: facebook/dinov2-small)",
    )
    add("--method", metavar="M", help="one of the methods listed below (default: adapt)")
    add("--image-size", metavar="PX", help="the input size in pixels (default: the backbone's own)")
    add("--base", metavar="DATA", help="base-class images or features, for a method that needs a bank")
    add(
        "--threshold",
        metavar="T",
        help="when to answer `unknown`: below a score from 0 to 1; or, with auto:10%%, for images far from "
        "every class, which also rejects about 10%% of the classes' own photos (plain auto is 5%%); or off "
        "(the default)",
    )
    add("--skip-unreadable", action="store_true", help="leave out labelled photos that cannot be read")
    add(
        "--transductive",
        action="store_true",
        help="allow a method whose answer for an image depends on the other queries",
    )
    add_layout_flags(parser)
    return parser


def add_unlabelled_flag(parser: argparse.ArgumentParser) -> None:
    about = "learn from these unlabelled images too, which may be the queries themselves; may be repeated"
    parser.add_argument("--unlabelled", action="append", default=[], metavar="PILE", help=about)


def check_classifier_flags(args: argparse.Namespace) -> None:
    from fsljax.core import storage

    if all(getattr(args, flag) is None for flag in ("support", "classifier", "classes", "descriptions")):
        raise UserError(
            "Give --support DIR, with a folder of photos for each class, or a saved --classifier, or the "
            "names of the --classes."
        )
    for flag in "method", "image_size", "base", "quality", "classes", "descriptions":
        if args.classifier and getattr(args, flag):
            raise UserError(
                f"A saved classifier has its own --{flag.replace('_', '-')}. Fit again to change it."
            )
    if args.support is not None and not (args.support and storage.is_dir(args.support)):
        raise UserError(f"There is no folder {args.support}. --support needs a folder for each class.")


def list_images(places: Sequence[str]) -> list[str]:
    """Returns the images in these files and folders, except those that `--sort-into` has put in them."""
    from fsljax.classifier.inputs import each_image
    from fsljax.classifier.sorting import without_sorted

    return [path for place in places for path in without_sorted(map(str, each_image(place)), place)]


def open_classifier(
    args: argparse.Namespace, queries: Sequence[str]
) -> tuple["Classifier", "ImageSet | None"]:
    """Loads or creates the classifier that the flags describe, and lists the photos in `--support`.

    Any `queries` that lie inside the support's folder are not taken for a class.
    """
    from fsljax.classifier import Classifier
    from fsljax.classifier.inputs import labelled
    from fsljax.core import settings

    process.keep_compiled_programs()
    if args.classifier is not None:
        classifier = Classifier.load(args.classifier, args.backbone, transductive=args.transductive)
        if args.threshold is not None:
            classifier.threshold = args.threshold
        if args.support is None:
            return classifier, None
        return classifier, labelled(args.support, None, layout_of(args), queries, known=classifier.classes)
    # The support is listed first, so that a mistake in it is reported before a backbone is downloaded.
    support = None if args.support is None else labelled(args.support, None, layout_of(args), queries)
    flags = "backbone", "method", "quality", "classes", "descriptions", "threshold", "base", "transductive"
    given = {name: getattr(args, name) for name in flags}
    size = args.image_size and settings.convert("--image-size", args.image_size, settings.Count)
    return Classifier(**{k: v for k, v in given.items() if v is not None}, image_size=size), support


def add_support(
    classifier: "Classifier",
    support: "ImageSet | None",
    skip_unreadable: bool,
    unlabelled: Sequence[str] = (),
) -> None:
    """Adds the support and the unlabelled images, if there are any, and logs the size of the classifier."""
    if support or unlabelled:
        classifier.add(support, unlabelled=unlabelled or None, skip_unreadable=skip_unreadable)
    way = len(classifier.classes)
    logger.info("%d %s, from %d photos.", way, "class" if way == 1 else "classes", len(classifier.photos))
