"""`fsljax table`."""

import argparse


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "tabulate stored results: methods by shots, over seeds, with differences from the first row"
    parser = commands.add_parser("table", help=about, description=about)
    parser.add_argument("results", nargs="+", metavar="RUN_OR_JSON", help="runs' folders and results files")
    formats = ["markdown", "csv", "latex"]
    parser.add_argument("--format", type=str.lower, choices=formats, default="markdown")
    add_name_flag(parser)
    parser.set_defaults(handler=_table)


def add_name_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--name",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a backbone or a method; OLD is its present name or a run's folder; may be repeated",
    )


def _table(args: argparse.Namespace) -> None:
    from fsljax.report.table import FORMATS, read_entries, tabulate

    print(FORMATS[args.format](tabulate(read_entries(args.results), args.name)))
