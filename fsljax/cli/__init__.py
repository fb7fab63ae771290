"""The `fsljax` command. Tables go to standard output, and everything else to standard error.

Handlers import JAX only when they run, so that `--help` and mistyped flags answer at once.
"""

import argparse
import sys
from collections.abc import Sequence

import fsljax
from fsljax.cli import data, evaluate, predict, process, report, run, weights
from fsljax.core.errors import UserError

_COMMANDS = (run, evaluate, predict, report, data, weights)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fsljax", description=fsljax.__doc__)
    parser.add_argument("--version", action="version", version=fsljax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    args, extra = parser.parse_known_args(argv)
    if extra and args.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    args.extra = extra
    try:
        with process.logging_to_stderr():
            return args.handler(args) or 0
    except UserError as error:
        print(f"fsljax: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(
            f"fsljax: {error}. If the disk is full, make room and run the same command again.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130
