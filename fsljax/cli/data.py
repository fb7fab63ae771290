"""`fsljax data`: check a data set, or pack it into shards."""

import argparse

_DATA = "a data set's folder, tfds:NAME, or scenes"


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "check a data set, or pack it into shards"
    actions = commands.add_parser("data", help=about, description=about).add_subparsers(
        dest="action", required=True
    )

    about = "show what a data set holds and what is wrong with it; exits with 1 on errors"
    check = actions.add_parser("check", help=about, description=about)
    check.add_argument("data", metavar="DATA", help=_DATA)
    check.set_defaults(handler=_check)

    about = "write a data set as a few large ArrayRecord shards, for buckets and slow disks"
    pack = actions.add_parser("pack", help=about, description=about)
    pack.add_argument("data", metavar="DATA", help=_DATA)
    pack.add_argument("out", metavar="OUT", help="a new or empty folder")
    pack.add_argument("--max-side", type=int, metavar="PX", help="shrink images whose longer side exceeds PX")
    pack.add_argument("--skip-unreadable", action="store_true", help="leave out images that cannot be read")
    pack.set_defaults(handler=_pack)


def _check(args: argparse.Namespace) -> int:
    from fsljax.data.check import check

    report = check(args.data)
    print(report)
    return 1 if report.errors else 0


def _pack(args: argparse.Namespace) -> None:
    from fsljax.data.check import describe
    from fsljax.data.sources import open_dataset
    from fsljax.data.sources.packed import pack

    pack(open_dataset(args.data), args.out, max_side=args.max_side, skip_unreadable=args.skip_unreadable)
    print(describe(open_dataset(args.out)))
