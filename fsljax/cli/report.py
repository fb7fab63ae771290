"""`fsljax report`."""

import argparse


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "write one HTML page with a run's curves, results, confusions and crops"
    parser = commands.add_parser("report", help=about, description=about)
    parser.add_argument("run", metavar="RUN", help="a run's folder, finished or not")
    parser.add_argument("--output", metavar="FILE.html", help="default: RUN/report.html")
    parser.set_defaults(handler=_report)


def _report(args: argparse.Namespace) -> None:
    from fsljax.report.run import write_report

    print(f"Wrote {write_report(args.run, args.output)}.")
