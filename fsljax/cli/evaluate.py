"""`fsljax evaluate` and `fsljax features`."""

import argparse
import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from fsljax.cli import process
from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.core.errors import UserError

if TYPE_CHECKING:
    from fsljax.evaluation.datasets import Opener, Target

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


def _opener(args: argparse.Namespace, data: list[str], **choices: Any) -> "Opener":
    """Loads `--backbone`, if given, and returns its `Opener`. The layout flags apply only to `data`."""
    from fsljax.config import DataConfig
    from fsljax.core import settings
    from fsljax.evaluation.datasets import Opener
    from fsljax.runs import Run, load_backbone, training_splits

    def reading(path: str) -> DataConfig:
        layout = layout_of(args).settings() if path in data else {}
        return DataConfig(path, skip_unreadable=args.skip_unreadable, **layout)

    choices |= {"published_split": bool(args.split), "precision": args.precision}
    if not args.backbone:
        return Opener(None, None, {}, reading, **choices)
    size = args.image_size and settings.convert("--image-size", args.image_size, settings.Count)
    backbone = load_backbone(args.backbone, size)
    trained_on = training_splits(args.backbone)
    return Opener(
        backbone, args.backbone, trained_on, reading, stored_bank=Run(args.backbone).bank, **choices
    )


def _warn_if_unsplit(args: argparse.Namespace, *targets: "Target") -> None:
    for columns in (target.columns for target in targets):
        if args.split and columns["split"] != args.split:
            logger.warning("%s has no %s split to choose, so it is taken whole.", columns["data"], args.split)


def _evaluate(args: argparse.Namespace) -> None:
    process.start(args)
    from fsljax.config import EvalConfig
    from fsljax.core import settings, sharding, storage
    from fsljax.evaluation import parse_method, results
    from fsljax.evaluation.datasets import evaluate_targets

    names = "way", "queries", "episodes", "repeats", "seed", "disjoint", "imbalance", "variable", "split"
    flags = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if args.shot is not None:
        flags["shots"] = settings.convert("--shot", args.shot, tuple[settings.Count, ...])
    if args.variable and {"way", "shots", "queries"} & set(flags):
        raise UserError(
            "--variable draws the ways, shots and queries. Leave out --way, --shot and --queries."
        )
    protocol = settings.from_dict(EvalConfig, {"methods": args.method, **flags}, "--")
    for text in protocol.methods:
        parse_method(text)
    if args.save_episodes and len(args.data) > 1:
        raise UserError("--save-episodes takes one data set at a time.")
    storage.check_replaceable(args.json, "results")
    storage.check_replaceable(args.save_episodes, "episodes")

    opener = _opener(args, args.data, base=args.base, val=args.val)
    targets = [opener.target(data, protocol) for data in args.data]
    _warn_if_unsplit(args, *targets)
    content, outcomes = evaluate_targets(targets, protocol)
    if sharding.is_leader():
        if args.json:
            storage.write_json(args.json, content)
        if args.save_episodes:
            results.save_episodes(args.save_episodes, outcomes[0], targets[0].source)
        print(results.table(content["results"]))


def _features(args: argparse.Namespace) -> None:
    process.start(args)
    from fsljax.config import EvalConfig
    from fsljax.core import settings, sharding, storage
    from fsljax.evaluation import parse_method
    from fsljax.features import save_features
    from fsljax.features.extract import Extractor

    protocol = settings.from_dict(EvalConfig, {"split": args.split or "test", "seed": args.seed}, "--")
    method = parse_method(args.views)
    if not args.output.lower().endswith(".npz"):
        raise UserError(f"A feature file's name must end in .npz, unlike {args.output}.")
    storage.check_replaceable(args.output)
    if not args.backbone:
        raise UserError("Give the --backbone that is to make the features.")
    target = _opener(args, [args.data]).target(
        args.data, dataclasses.replace(protocol, methods=(args.views,))
    )
    if not isinstance(target.source, Extractor):
        raise UserError(f"{args.data} already holds features.")
    _warn_if_unsplit(args, target)
    target.source.check_views(method.views)
    features = target.source.extract(
        method.views, None, (protocol.seed, 0), method.needs._replace(pixels=False)
    )
    if sharding.is_leader():
        save_features(
            dataclasses.replace(features, origin={**features.origin, **target.columns}), args.output
        )
        images, views, dim = features.vectors.shape
        print(f"Wrote features [image, view, dim] = [{images}, {views}, {dim}] to {args.output}.")
