"""The `fsljax` command. Tables go to standard output, and everything else to standard error.

Handlers import JAX only when they run, so that `--help` and mistyped flags answer at once.
"""

import argparse
import difflib
import errno
import os
import sys
from collections.abc import Sequence

import fsljax
from fsljax.cli import (
    data,
    evaluate,
    interrupt,
    label,
    predict,
    process,
    report,
    run,
    score,
    streams,
    suggest,
    table,
    weights,
)
from fsljax.core import cluster, plugins
from fsljax.core.errors import UserError, is_out_of_memory

_COMMANDS = (run, evaluate, predict, score, suggest, label, table, report, data, weights)
# These leave the accelerator free, so that they can run beside training.
_CPU_COMMANDS = {"data", "export", "import", "report", "table"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A user's mistake is printed without a traceback."""
    streams.harden()
    process.reach_buckets_through_fsspec()
    try:
        with interrupt.promptly(), process.logging_to_stderr():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return interrupt.STATUS
    except Exception as error:
        if not (message := _explain(error)):
            raise
        print(f"fsljax: {message}", file=sys.stderr)
        return 1


def _dispatch(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="fsljax", description=fsljax.__doc__)
    parser.add_argument("--version", action="version", version=fsljax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    _add_plugin_flag(parser)
    # The help lists the plugins' methods, but is printed during parsing, so plugins must load first.
    if {"-h", "--help"} & set(words):
        process.leave_accelerator()
        early = argparse.ArgumentParser("fsljax", add_help=False, allow_abbrev=False)
        _add_plugin_flag(early)
        _load_plugins(early.parse_known_args(words)[0])
    args, extra = parser.parse_known_args(words)
    if extra and args.command != "run":
        flags = commands.choices[args.command]._option_string_actions
        close = difflib.get_close_matches(extra[0].partition("=")[0], flags, n=1, cutoff=0.8)
        hint = f". Did you mean {close[0]}?" if close else ""
        parser.error(f"unrecognized arguments: {' '.join(extra)}{hint}")
    args.extra = extra
    # A command that cannot join the other hosts must avoid a pod's TPU, which would wait for them.
    alone_on_pod = "distributed" not in args and cluster.on_pod()
    if args.command in _CPU_COMMANDS or getattr(args, "print_config", False) or alone_on_pod:
        process.leave_accelerator()
    _load_plugins(args)
    status = args.handler(args) or 0
    sys.stdout.flush()
    return status


def _add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    """Adds `--plugin` to every command at or below `parser`."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    for group in groups:
        for command in set(group.choices.values()):
            _add_plugin_flag(command)
    if not groups:
        about = "a file that registers methods, backbones or objectives of your own; may be repeated"
        parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help=about)


def _load_plugins(args: argparse.Namespace) -> None:
    for path in args.plugin:
        plugins.load_plugin(path)


def _explain(error: Exception) -> str | None:
    """Returns the message for a user's mistake or a shortage or failure of the machine. A bug gets None."""
    message = str(error)
    if not isinstance(error, UserError):
        # A thread needs memory for its stack, and Python does not say why one could not start.
        if is_out_of_memory(error) or message == "can't start new thread":
            detail = f" ({message.splitlines()[0][:200].rstrip('.')})" if message else ""
            return f"Out of memory{detail}. Free some or raise its limit, and run the command again."
        from fsljax.core import storage

        if not storage.is_storage_error(error):
            return None
        message = " ".join((message or type(error).__name__).split()).rstrip(".") + "."
    # The text is matched because Orbax's TensorStore gives the system's message but no error number.
    if any(os.strerror(number) in message for number in (errno.ENOSPC, errno.EDQUOT)):
        message += " The disk is full: make room and run the same command again."
    return message
