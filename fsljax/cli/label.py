"""`fsljax label`."""

import argparse
import importlib.util
import logging
import os
import threading

from fsljax.cli import process
from fsljax.cli.classifier import add_classifier_parser, check_classifier_flags, open_classifier
from fsljax.core.errors import UserError

logger = logging.getLogger(__name__)


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "label a pile of photos in the browser, and end with sorted folders and a classifier"
    parser = add_classifier_parser(commands, "label", about)
    parser.conflict_handler = parser._optionals.conflict_handler = "resolve"
    add = parser.add_argument
    add("pile", metavar="PILE", help="the folder of photos to label")
    add(
        "--labels",
        dest="labels_file",
        metavar="FILE.csv",
        help="keep the labels here (default: PILE-labels.csv, beside the pile)",
    )
    add("--port", type=int, default=0, metavar="N", help="the port on 127.0.0.1 (default: any free one)")
    add("--no-browser", action="store_true", help="only print the page's address")
    add("--save", metavar="FILE.npz", help="where the page saves the classifier (default: beside the labels)")
    add("--output", metavar="FILE.csv", help="where it saves the answers (default: beside the labels)")
    add("--sort-into", metavar="OUT", help="where it makes the sorted folders (default: beside the labels)")
    add("--threshold", metavar="T", help="as for predict; it applies only to the classifier that is saved")
    parser.set_defaults(handler=_label, labels="")  # The support's classes come from its own folder.


def _label(args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("aiohttp"):
        raise UserError("The page needs the label extra: pip install '.[label]' in fsljax's folder.")
    # NumPy and XLA take turns on small tasks here, which is quicker if BLAS has no threads of its own.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if args.support is not None or args.classifier is not None:
        check_classifier_flags(args)
    process.keep_freed_memory()
    with process.without_collecting():
        import asyncio
        import webbrowser

        from fsljax.classifier.labelling import Labelling
        from fsljax.core import storage
        from fsljax.label import server
        from fsljax.label.actions import SavePlaces

    def ready(address: str, single_use_address: str) -> None:
        print(address, flush=True)
        logger.info("Every label is saved at once in %s. Press Ctrl-C to stop.", outputs.labels)
        # From now on several threads fit at once, and their progress bars cannot share a terminal.
        logging.getLogger("fsljax").setLevel(logging.WARNING)
        if not args.no_browser:  # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[single_use_address], daemon=True).start()

    if args.labels_file is None:  # Each pile has its own, since cameras give different photos the same names.
        args.labels_file = f"{storage.locate(args.pile)}-labels.csv"
    _check(args)
    outputs = SavePlaces.beside(
        args.labels_file, classifier=args.save, answers=args.output, folders=args.sort_into
    )
    with server.listen(args.port) as listener:
        classifier, support = open_classifier(args, [args.pile])
        labelling = Labelling(args.pile, outputs.labels, classifier, support)
        asyncio.run(server.serve(labelling, outputs, listener, ready))


def _check(args: argparse.Namespace) -> None:
    """Raises for the mistakes in the flags that can be found before a backbone is loaded."""
    from fsljax.classifier import prediction_table, sorting
    from fsljax.core import storage

    if not (args.pile and storage.is_dir(args.pile)):
        raise UserError(f"There is no folder {args.pile!r}. Give the folder of the photos to label.")
    named = [
        storage.locate(path) for path in (args.labels_file, args.save, args.output, args.sort_into) if path
    ]
    if len(set(named)) < len(named):
        raise UserError("--labels, --save, --output and --sort-into need different names.")
    storage.check_replaceable(args.save, "classifier")
    prediction_table.check_replaceable(args.output)
    if args.sort_into is not None:
        sorting.check_destination(args.sort_into, [args.pile], args.support)
