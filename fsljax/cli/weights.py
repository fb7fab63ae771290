"""`fsljax import` and `fsljax export`."""

import argparse

from fsljax.core.errors import UserError


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "make a run folder from a published PyTorch checkpoint, or from any other weights"
    parser = commands.add_parser("import", help=about, description=about)
    parser.add_argument("source", metavar="CHECKPOINT")
    parser.add_argument("--workdir", required=True, metavar="RUN", help="a new folder")
    parser.add_argument(
        "--dataset", default="mini", help="what it was trained on: mini (the default), tiered or cifar"
    )
    parser.add_argument(
        "--publisher", help="whose code saved it, if its tensors do not tell: deepemd or feat"
    )
    parser.set_defaults(handler=_import)

    about = "write a backbone as safetensors, or a saved classifier as ONNX"
    parser = commands.add_parser("export", help=about, description=about)
    parser.add_argument(
        "source", metavar="SOURCE", help="a run or any other backbone; for ONNX, a saved classifier"
    )
    parser.add_argument("file", metavar="FILE", help="a new file: FILE.safetensors or FILE.onnx")
    parser.add_argument(
        "--backbone", metavar="B", help="where a classifier's weights are, if they have moved"
    )
    parser.set_defaults(handler=_export)


def _import(args: argparse.Namespace) -> None:
    from fsljax.runs import import_weights

    import_weights(args.source, args.workdir, args.dataset, args.publisher)
    print(f"Imported {args.source}. Use it with --backbone {args.workdir}.")


def _export(args: argparse.Namespace) -> None:
    if args.file.lower().endswith(".onnx"):
        _export_classifier(args)
    else:
        _export_backbone(args)
    print(f"Wrote {args.file}.")


def _export_backbone(args: argparse.Namespace) -> None:
    from fsljax.core import storage
    from fsljax.runs import load_backbone, training_splits
    from fsljax.weights import save_weights

    if args.backbone is not None or args.source.lower().endswith(".npz"):
        raise UserError(f"A saved classifier is exported to FILE.onnx, not to {args.file}.")
    storage.check_replaceable(args.file)
    save_weights(load_backbone(args.source), args.file, training_splits(args.source))


def _export_classifier(args: argparse.Namespace) -> None:
    from fsljax.classifier import Classifier
    from fsljax.core import storage
    from fsljax.onnx import check_export

    check_export(args.file)
    if storage.is_dir(args.source) or args.source.endswith(".safetensors"):
        raise UserError(
            f"{args.source} is no saved classifier, which ONNX needs. Make one with `fsljax predict --save`, "
            "or export a backbone to FILE.safetensors."
        )
    # A transductive method is allowed to load, so that `export` can say why it cannot be exported.
    classifier = Classifier.load(args.source, args.backbone, transductive=True)
    classifier.export(args.file)
