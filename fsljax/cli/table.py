"""`fsljax table`."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsljax.report.table.published import PublishedRow


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "tabulate stored results: methods by shots, over seeds, with differences from the first row"
    parser = commands.add_parser("table", help=about, description=about)
    parser.add_argument(
        "results", nargs="+", metavar="RUN_OR_JSON", help="runs, sweeps' folders and results files"
    )
    formats = ["markdown", "csv", "latex"]
    parser.add_argument("--format", type=str.lower, choices=formats, default="markdown")
    add_name_flag(parser)
    parser.add_argument(
        "--published",
        action="append",
        default=[],
        metavar="FILE.csv",
        help="add published figures from a file with the columns method,1-shot,5-shot,source, or those that "
        "fsljax quotes for miniimagenet or tieredimagenet; may be repeated",
    )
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
    from fsljax.core.run_files import expand_sweeps
    from fsljax.report.table import FORMATS, read_entries, tabulate

    groups = tabulate(read_entries(expand_sweeps(args.results, only_finished=True)), args.name)
    for origin in args.published:
        from fsljax.report.table.published_file import with_published

        groups = with_published(groups, _published_rows(origin), origin)
    print(FORMATS[args.format](groups))


def _published_rows(origin: str) -> "list[PublishedRow]":
    from fsljax.core import storage
    from fsljax.report.table.published_file import read_published

    # A folder may well be named after its benchmark.
    if storage.exists(origin) and not storage.is_dir(origin):
        return read_published(origin)
    from fsljax.pipeline.published import benchmark_figures

    return benchmark_figures(origin)
