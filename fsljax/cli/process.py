"""Settings of the whole process, which a command may change and a library must not."""

import argparse
import contextlib
import ctypes
import gc
import logging
import os
import platform
import re
import signal
import sys
import threading
from collections.abc import Iterator

from fsljax.cli import interrupt
from fsljax.core import cluster
from fsljax.core.errors import UserError

_TPU_START_SECONDS = 120
_CACHE_BYTES = 2**28
_JOIN_THE_POD = "Run the command on every host with --distributed added, as scripts/launch_pod.sh does."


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


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For imports, which leave no garbage. Searching them for it, now and at exit, takes most of a second."""
    first = "jax" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
        gc.enable()


def keep_compiled_programs() -> None:
    """Turns JAX's compilation cache on, unless its own variables have spoken. It holds no photo or weight."""
    import jax

    from fsljax.core import compiled, storage

    chosen = jax.config.values
    if chosen["jax_compilation_cache_dir"] is None and chosen["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):  # A home that cannot be written only costs time.
            (folder := storage.cache_folder() / "compiled").mkdir(0o700, parents=True, exist_ok=True)
            compiled.keep_in(folder, _CACHE_BYTES)


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (run the same command on each)")
    group.add_argument(
        "--distributed", action="store_true", help="let JAX find the other hosts of a TPU pod or Slurm job"
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="or name host 0's address, with the next two"
    )
    group.add_argument(
        "--hosts", type=int, metavar="N", help="how many hosts there are; 1 alone joins no others"
    )
    group.add_argument("--host", type=int, metavar="I", help="this one's number, from 0")


def leave_accelerator() -> None:
    """Keeps JAX on the CPU. A TPU admits one process, and on a GPU JAX reserves most of the memory."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")


def start(args: argparse.Namespace) -> None:
    """Joins the other hosts, or refuses to start without them. All but the first then log nothing."""
    if getattr(args, "print_config", False):
        return
    keep_freed_memory()
    named = args.coordinator, args.hosts, args.host
    alone = named == (None, 1, None)
    if named != (None, None, None) and not alone and (None in named or not 0 <= args.host < args.hosts):
        raise UserError("Give --coordinator HOST:PORT, --hosts N and --host I together, with 0 <= I < N.")
    if args.coordinator is not None and not re.fullmatch(r".+:\d+", args.coordinator):
        raise UserError(f"--coordinator needs HOST:PORT, such as 10.0.0.2:8476, not {args.coordinator!r}.")
    joining = not alone and (args.distributed or args.coordinator is not None)
    if not (joining or alone):
        _refuse_if_one_of_several()

    import jax

    from fsljax.core import sharding

    if joining:
        sharding.join_hosts(*named)
        if (
            getattr(args, "mode", "eval") == "eval"
        ):  # Nothing to save, and JAX's handler would only take note.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    in_doubt = cluster.tpu_worker() == 0 and not (joining or alone)
    with _giving_up_on_pod() if in_doubt else contextlib.nullcontext():
        hosts = jax.process_count()  # Starts the backend.
    if hosts > 1 and not jax.distributed.is_initialized():
        raise UserError(f"This is one of a TPU pod's {hosts} hosts. {_JOIN_THE_POD}")
    if len({len(jax.local_devices(host)) for host in range(hosts)}) > 1:
        raise UserError("The hosts have different numbers of devices. Give each the same number.")
    if not sharding.is_leader():
        logging.getLogger("fsljax").setLevel(logging.ERROR)


def _refuse_if_one_of_several() -> None:
    if cluster.on_pod():
        raise UserError(f"This is one host of a TPU pod, which cannot run alone. {_JOIN_THE_POD}")
    if cluster.tasks() > 1:
        raise UserError(
            f"This is one of a job's {cluster.tasks()} tasks. Add --distributed to make them one run, "
            "or --hosts 1 if each does other work."
        )


@contextlib.contextmanager
def _giving_up_on_pod() -> Iterator[None]:
    """Nothing on a pod's first host tells it from a lone TPU VM, but its TPU waits for the others."""

    def give_up() -> None:
        print(
            f"fsljax: The TPU has not started in {_TPU_START_SECONDS} seconds. Is this a host of a pod? "
            f"{_JOIN_THE_POD} If it is not, --hosts 1 waits for longer.",
            file=sys.stderr,
            flush=True,
        )
        interrupt.leave_now(1)

    timer = threading.Timer(_TPU_START_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
