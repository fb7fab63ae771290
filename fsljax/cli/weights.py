"""`fsljax import` and `fsljax export`."""

import argparse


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

    about = "write a backbone as safetensors"
    parser = commands.add_parser("export", help=about, description=about)
    parser.add_argument("source", metavar="RUN", help="a run, or anything else that --backbone takes")
    parser.add_argument("file", metavar="FILE.safetensors", help="a new file")
    parser.set_defaults(handler=_export)


def _import(args: argparse.Namespace) -> None:
    from fsljax.runs import import_weights

    import_weights(args.source, args.workdir, args.dataset, args.publisher)
    print(f"Imported {args.source}. Use it with --backbone {args.workdir}.")


def _export(args: argparse.Namespace) -> None:
    from fsljax.core import storage
    from fsljax.runs import load_backbone, training_splits
    from fsljax.weights import save_weights

    storage.check_replaceable(args.file)
    save_weights(load_backbone(args.source), args.file, training_splits(args.source))
    print(f"Wrote {args.file}.")
