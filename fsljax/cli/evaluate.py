"""`fsljax evaluate` and `fsljax features`."""

import argparse
import dataclasses
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fsljax.cli import process
from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from fsljax.evaluation.compare import Comparison
    from fsljax.evaluation.sets import EvalSet
    from fsljax.features.extract import Extractor
    from fsljax.features.method import Method
    from fsljax.features.source import FeatureSource
    from fsljax.models import Backbone

logger = logging.getLogger(__name__)

_BACKBONE = "a run's folder, a weights file, or a Hugging Face name such as facebook/dinov2-small"


class HelpWithMethods(argparse.Action):
    """Prints the help and then the list of methods. The list imports JAX, so it is built only on request."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from fsljax.features.method import method_help

        print(f"{parser.format_help()}\n{method_help()}")
        parser.exit()


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "compare methods on shared few-shot episodes"
    parser = _shared_flags(
        commands, "evaluate", about, "+", "data sets or feature files; several give one table"
    )
    parser.add_argument("--method", default="proto", help="several are separated by commas (default: proto)")
    parser.add_argument("--way", help="classes in an episode (default: 5)")
    parser.add_argument("--shot", help="support images of each class (default: 1,5)")
    parser.add_argument("--queries", help="queries of each class (default: 15)")
    parser.add_argument("--episodes", default=2000, help="number of episodes (default: 2000)")
    parser.add_argument(
        "--repeats", default=1, help="evaluations to pool, each with fresh crops and episodes (default: 1)"
    )
    parser.add_argument(
        "--disjoint", action="store_true", help="draw only episodes that share no image, which may be fewer"
    )
    parser.add_argument(
        "--imbalance",
        nargs="?",
        const=2,
        default=0,
        metavar="A",
        help="share the queries among the classes by a Dirichlet(A) draw (A is 2 if left out)",
    )
    parser.add_argument("--variable", action="store_true", help="Meta-Dataset's varying ways and shots")
    parser.add_argument(
        "--base",
        metavar="DATA",
        help="base-class images or features for the bank (default: the run's bank, or DATA's train split)",
    )
    parser.add_argument(
        "--val", metavar="DATA", help="images or features that auto tunes on (default: DATA's val split)"
    )
    parser.add_argument("--json", metavar="FILE", help="write the results and their protocol")
    parser.add_argument("--save-episodes", metavar="FILE.npz", help="write the episodes and every prediction")
    parser.set_defaults(handler=_evaluate)

    parser = _shared_flags(commands, "features", "write a split's features to a file", None, "a data set")
    parser.add_argument(
        "--views", default="center", help="the views to embed, such as center (the default) or crops:7"
    )
    parser.add_argument("--output", required=True, metavar="FILE.npz")
    parser.set_defaults(handler=_features)


def _shared_flags(
    commands: argparse._SubParsersAction, name: str, about: str, count: str | None, data: str
) -> argparse.ArgumentParser:
    """Adds a command with the flags that `evaluate` and `features` share. `count` is DATA's `nargs`."""
    parser = commands.add_parser(name, help=about, description=about, add_help=False)
    parser.add_argument("-h", "--help", action=HelpWithMethods, nargs=0, help="show this, and the methods")
    parser.add_argument("data", nargs=count, metavar="DATA", help=data)
    parser.add_argument("--backbone", metavar="B", help=_BACKBONE)
    parser.add_argument(
        "--image-size", metavar="PX", help="the input size in pixels (default: the backbone's own)"
    )
    parser.add_argument(
        "--split",
        help="train, val or test (the default); a data set without splits is used whole, but naming a split "
        "selects a known benchmark's published one",
    )
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16"),
        default="auto",
        help="what the backbone computes in (default: bfloat16 on an accelerator, float32 on a CPU)",
    )
    parser.add_argument("--seed", default=0, help="the random seed of the episodes and crops (default: 0)")
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out images that cannot be read")
    add_layout_flags(parser)
    process.add_host_flags(parser)
    return parser


def _backbone(args: argparse.Namespace) -> tuple["Backbone | None", dict[str, Any]]:
    """Loads `--backbone`, if it is given. Returns it, and the splits that it was trained with."""
    from fsljax.core import settings
    from fsljax.runs import load_backbone, training_splits

    if not args.backbone:
        return None, {}
    size = args.image_size and settings.convert("--image-size", args.image_size, settings.Count)
    return load_backbone(args.backbone, size), training_splits(args.backbone)


def _open_sets(args: argparse.Namespace, comparison: "Comparison") -> list["EvalSet"]:
    """Opens each DATA, with the bank and the validation classes if a method needs them."""
    from fsljax.config import DataConfig
    from fsljax.data.survey import warn_if_shrunk
    from fsljax.evaluation.sets import set_of_features
    from fsljax.features.files import is_feature_file
    from fsljax.features.opening import open_source, required
    from fsljax.runs import Run

    backbone, trained_on = _backbone(args)
    methods = comparison.methods

    def source(path: str, split: str, boxes: bool = False) -> "FeatureSource":
        layout = layout_of(args).settings() if path in args.data else {}  # The layout flags describe DATA.
        return open_source(
            DataConfig(path, skip_unreadable=args.skip_unreadable, **layout),
            split,
            backbone,
            trained_on=trained_on,
            published_split=bool(args.split),
            boxes=boxes,
            precision=args.precision,
        )

    base, run_bank, validation = None, None, None
    if comparison.uses_bank and args.base:
        base = source(args.base, "train")
    elif comparison.uses_bank and backbone:
        run_bank = Run(args.backbone).bank(backbone)
    if args.val and any(method.needs.validation for method in methods):
        validation = source(args.val, "val", boxes=any(method.views.true_boxes for method in methods))

    def opened(path: str) -> "EvalSet":
        if is_feature_file(path):
            return set_of_features(
                path, backbone_name=args.backbone, base=base or run_bank, validation=validation
            )
        network = required(backbone, path)
        images = _open_images(
            args, path, network, trained_on, methods, base=base, run_bank=run_bank, validation=validation
        )
        if any(method.needs.views for method in methods):
            warn_if_shrunk(images.source.images, network.config.image_size)
        return images

    return [opened(path) for path in args.data]


def _open_images(
    args: argparse.Namespace,
    path: str,
    backbone: "Backbone",
    trained_on: dict[str, Any],
    methods: Sequence["Method"],
    **sources: Any,
) -> "EvalSet[Extractor]":
    """Opens the data set at `path` as the flags describe it. `sources` are passed to `set_of_images`."""
    from fsljax.config import DataConfig
    from fsljax.evaluation.sets import set_of_images
    from fsljax.features.opening import open_benchmark

    config = DataConfig(path, skip_unreadable=args.skip_unreadable, **layout_of(args).settings())
    return set_of_images(
        open_benchmark(config, trained_on, published_split=bool(args.split)),
        args.split or "test",
        backbone,
        methods,
        backbone_name=args.backbone,
        trained_on=trained_on,
        precision=args.precision,
        **sources,
    )


def _warn_if_unsplit(args: argparse.Namespace, columns: dict[str, Any]) -> None:
    if args.split and columns["split"] != args.split:
        logger.warning("%s has no %s split to choose, so it is taken whole.", columns["data"], args.split)


def _evaluate(args: argparse.Namespace) -> None:
    process.start(args)
    from fsljax.config import EvalConfig
    from fsljax.core import settings, sharding, storage
    from fsljax.evaluation import results
    from fsljax.evaluation.compare import Comparison
    from fsljax.evaluation.tabulate import evaluate_sets
    from fsljax.report.table import evaluation_text

    names = "way", "queries", "episodes", "repeats", "seed", "disjoint", "imbalance", "variable", "split"
    flags = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.shot is not None:
        flags["shots"] = settings.convert("--shot", args.shot, tuple[settings.Count, ...])
    if args.variable and {"way", "shots", "queries"} & set(flags):
        raise UserError(
            "--variable draws the ways, shots and queries. Leave out --way, --shot and --queries."
        )
    comparison = Comparison.of(settings.from_dict(EvalConfig, {"methods": args.method, **flags}, "--"))
    if args.save_episodes and len(args.data) > 1:
        raise UserError("--save-episodes takes one data set at a time.")
    storage.check_replaceable(args.json, "results")
    storage.check_replaceable(args.save_episodes, "episodes")

    sets = _open_sets(args, comparison)
    for each in sets:
        _warn_if_unsplit(args, each.columns)
        comparison.check(each)
        each.warn_if_seen()
    content, outcomes = evaluate_sets(sets, comparison)
    if sharding.is_leader():
        if args.json:
            storage.write_json(args.json, content)
        if args.save_episodes:
            results.save_episodes(args.save_episodes, outcomes[0], sets[0].source)
        print(evaluation_text(content["results"]))


def _features(args: argparse.Namespace) -> None:
    process.start(args)
    from fsljax.config import EvalConfig
    from fsljax.core import settings, sharding, storage
    from fsljax.evaluation import parse_method
    from fsljax.features import save_features
    from fsljax.features.files import is_feature_file

    protocol = settings.from_dict(EvalConfig, {"split": args.split or "test", "seed": args.seed}, "--")
    method = parse_method(args.views)
    if not args.output.lower().endswith(".npz"):
        raise UserError(f"A feature file's name must end in .npz, unlike {args.output}.")
    storage.check_replaceable(args.output)
    backbone, trained_on = _backbone(args)
    if backbone is None:
        raise UserError("Give the --backbone that is to make the features.")
    if is_feature_file(args.data):
        raise UserError(f"{args.data} already holds features.")
    opened = _open_images(args, args.data, backbone, trained_on, [method])
    _warn_if_unsplit(args, opened.columns)
    opened.source.check(method)
    features = opened.source.extract(
        method.views, seed=(protocol.seed, 0), needs=method.needs._replace(pixels=False)
    )
    if sharding.is_leader():
        save_features(
            dataclasses.replace(features, origin={**features.origin, **opened.columns}), args.output
        )
        images, views, dim = features.vectors.shape
        print(f"Wrote features [image, view, dim] = [{images}, {views}, {dim}] to {args.output}.")
