"""Settings of the whole process, which a command may change and a library must not."""

import argparse
import contextlib
import ctypes
import logging
import platform
import sys
from collections.abc import Iterator

from fsljax.core.errors import UserError


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces `sys.stderr` while it is drawn, so look that up each time.
        print(
            "Warning: " * (record.levelno >= logging.WARNING) + record.getMessage(),
            file=sys.stderr,
            flush=True,
        )


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("fsljax"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Orbax's and Grain's absl gives the root logger a handler too.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def keep_freed_memory() -> None:
    """Stops glibc from handing each step's buffers back to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(arena_max, 1)  # A thread's own arena maps anew whatever exceeds 64 MB.


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (run the same command on each)")
    group.add_argument(
        "--distributed", action="store_true", help="let JAX find the other hosts of a TPU pod or Slurm job"
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="or name host 0's address, with the next two"
    )
    group.add_argument("--hosts", type=int, metavar="N", help="how many hosts there are")
    group.add_argument("--host", type=int, metavar="I", help="this one's number, from 0")


def start(args: argparse.Namespace) -> None:
    """Joins the other hosts, if asked to. All but the first then log nothing."""
    from fsljax.core import sharding

    keep_freed_memory()
    named = args.coordinator, args.hosts, args.host
    if any(value is not None for value in named):
        if None in named or not 0 <= args.host < args.hosts:
            raise UserError("Give --coordinator HOST:PORT, --hosts N and --host I together, with 0 <= I < N.")
        sharding.join_hosts(*named)
    elif args.distributed:
        sharding.join_hosts()
    if not sharding.is_leader():
        logging.getLogger("fsljax").setLevel(logging.ERROR)
