"""`fsljax data`: check a data set, or pack it into shards."""

import argparse

from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.core.errors import UserError

_KIND = "data check"
_DATA = "a data set's folder, tfds:NAME, or scenes"


def add_parser(commands: argparse._SubParsersAction) -> None:
    about = "check a data set, or pack it into shards"
    actions = commands.add_parser("data", help=about, description=about).add_subparsers(
        dest="action", required=True
    )

    about = "show what a data set holds and what is wrong with it; exits with 1 on errors"
    check = actions.add_parser("check", help=about, description=about)
    check.add_argument("data", metavar="DATA", help=_DATA)
    check.add_argument("--json", metavar="FILE", help="write the classes, warnings and errors")
    add_layout_flags(check)
    check.set_defaults(handler=_check)

    about = "write a data set as a few large ArrayRecord shards, for buckets and slow disks"
    pack = actions.add_parser("pack", help=about, description=about)
    pack.add_argument("data", metavar="DATA", help=_DATA)
    pack.add_argument("out", metavar="OUT", help="a new or empty folder")
    pack.add_argument("--max-side", type=int, metavar="PX", help="shrink images whose longer side exceeds PX")
    pack.add_argument("--skip-unreadable", action="store_true", help="leave out images that cannot be read")
    add_layout_flags(pack)
    pack.set_defaults(handler=_pack)


def _check(args: argparse.Namespace) -> int:
    from fsljax.core import storage
    from fsljax.data.check import check

    storage.check_replaceable(args.json, _KIND)
    report = check(args.data, layout_of(args))
    if args.json:
        storage.write_json(args.json, {"kind": _KIND, **report.findings()})
    if not report.dataset.layout:
        raise UserError("\n".join(report.errors + report.warnings))
    print(report)
    return 1 if report.errors else 0


def _pack(args: argparse.Namespace) -> None:
    from fsljax.data.check import describe
    from fsljax.data.sources import open_dataset
    from fsljax.data.sources.packed import pack

    dataset = open_dataset(args.data, layout_of(args))
    pack(dataset, args.out, max_side=args.max_side, skip_unreadable=args.skip_unreadable)
    print(describe(open_dataset(args.out)))
