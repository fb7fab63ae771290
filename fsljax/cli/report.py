"""`fsljax report`."""

import argparse

from fsljax.cli import process
from fsljax.cli.table import add_name_flag


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "write one HTML page with a run's curves, results, confusions and crops, or compare several runs"
    parser = commands.add_parser("report", help=about, description=about)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, finished or not, or a sweep's folder")
    parser.add_argument(
        "--output", metavar="FILE.html", help="default: RUN/report.html, or ./report.html for several runs"
    )
    parser.add_argument(
        "--curves",
        metavar="FILE",
        help="write the learning curves as one .pdf, .png or .svg figure; a page then needs --output",
    )
    add_name_flag(parser)
    parser.set_defaults(handler=_report)


def _report(args: argparse.Namespace) -> None:
    with process.without_collecting():
        from fsljax.core.run_files import expand_sweeps
        from fsljax.report.run import write_report
        from fsljax.report.several_runs import RunComparison

    runs = expand_sweeps(args.runs)
    several = len(runs) > 1
    if several or args.curves:
        comparison = RunComparison(runs, args.name)
    if args.curves:
        comparison.write_curves(args.curves)
        print(f"Wrote {args.curves}.")
        if not args.output:
            return
    if several:
        print(f"Wrote {comparison.write_page(args.output or 'report.html')}.")
    else:
        print(f"Wrote {write_report(runs[0], args.output)}.")
