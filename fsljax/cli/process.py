"""Changes process-wide settings, which a command may do and a library must not."""

import argparse
import contextlib
import ctypes
import gc
import importlib.util
import logging
import os
import platform
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

from fsljax.cli import interrupt
from fsljax.core import cluster, system
from fsljax.core.errors import UserError

_TPU_START_SECONDS = 120
_CACHE_BYTES = 2**28
_NAME_THE_COORDINATOR = "--coordinator HOST:PORT, with the machine of task 0 and a free port"
_JOIN_THE_POD = "Run the command on every host with --distributed added, as scripts/launch_pod.sh does."


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # A progress bar replaces `sys.stderr` while it is drawn, so look that up each time.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Within this context, fsljax's messages of level INFO and above go to standard error."""
    logger, handler = logging.getLogger("fsljax"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # absl, which Orbax and Grain use, gives the root logger a handler too.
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
        # Use one arena, since a thread's own arena maps any block over 64 MB afresh. An accelerator's
        # host keeps its arenas: the steps' buffers are on the device, and many threads decode at once.
        if not _may_have_accelerator():
            ctypes.CDLL(None).mallopt(arena_max, 1)


def _may_have_accelerator() -> bool:
    """Returns whether JAX has a GPU's or TPU's plugin and may use it, without starting JAX."""
    installed = any(importlib.util.find_spec(package) for package in ("jax_plugins", "libtpu"))
    return installed and os.environ.get("JAX_PLATFORMS") != "cpu"


def reach_buckets_through_fsspec() -> None:
    """Keeps epath, and so Orbax, from using TensorFlow for buckets just because it is installed."""
    os.environ.setdefault("EPATH_USE_TF", "false")


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pauses garbage collection during imports, and exempts the objects of JAX's first import from it.

    Imports leave no garbage, and searching their objects for some, now and at exit, takes most of a second.
    """
    first = "jax" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
        gc.enable()


def keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache, unless the user has chosen its folder or turned it off.

    The cache holds no photos or weights.
    """
    import jax

    from fsljax.core import compiled, storage

    chosen = jax.config.values
    if chosen["jax_compilation_cache_dir"] is None and chosen["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):  # A home that cannot be written only costs time.
            folder = storage.cache_folder() / "compiled"
            compiled.keep_in(folder, compiled.prepare_bounded(folder, _CACHE_BYTES))
            # So do a full disk and an outsized program, of which JAX would warn each time.
            warnings.filterwarnings("ignore", "Cache value for key .* exceeds the maximum cache size")
            warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (run the same command on each)")
    group.add_argument(
        "--distributed", action="store_true", help="let JAX find the other hosts of a TPU pod or Slurm job"
    )
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="the address of host 0, in place of --distributed; needs --hosts and --host, except under "
        "srun or mpirun",
    )
    group.add_argument(
        "--hosts",
        type=int,
        metavar="N",
        help="the number of hosts; --hosts 1 by itself runs without the others",
    )
    group.add_argument("--host", type=int, metavar="I", help="this host's number, from 0")


def leave_accelerator() -> None:
    """Keeps JAX on the CPU. A TPU admits one process, and on a GPU JAX reserves most of the memory."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")


def start(args: argparse.Namespace) -> None:
    """Starts JAX and joins the other hosts, or raises UserError if this host cannot run without them.

    Afterwards, every host but the first logs only errors.
    """
    if getattr(args, "print_config", False):
        return
    keep_freed_memory()
    if args.coordinator and args.hosts is None and args.host is None and cluster.tasks() > 1:
        args.hosts, args.host = cluster.tasks(), cluster.task()
    named = args.coordinator, args.hosts, args.host
    alone = named == (None, 1, None)
    if named != (None, None, None) and not alone and (None in named or not 0 <= args.host < args.hosts):
        raise UserError("Give --coordinator HOST:PORT, --hosts N and --host I together, with 0 <= I < N.")
    if args.coordinator is not None and not re.fullmatch(r".+:\d+", args.coordinator):
        raise UserError(f"--coordinator needs HOST:PORT, such as 10.0.0.2:8476, not {args.coordinator!r}.")
    joining = not alone and (args.distributed or args.coordinator is not None)
    if not (joining or alone):
        _refuse_if_one_of_several()
    if joining:
        _check_joinable(args.coordinator)

    import jax

    from fsljax.core import sharding

    if joining:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        sharding.join_hosts(coordinator=args.coordinator, hosts=args.hosts, host=args.host)
        # An evaluation has nothing to save, so SIGTERM should end it. JAX's handler only records the signal.
        if getattr(args, "mode", "eval") == "eval":
            signal.signal(signal.SIGTERM, on_sigterm or signal.SIG_DFL)
    else:  # Hosts that work together need one cache that they all share, which only the user can name.
        keep_compiled_programs()
    maybe_on_pod = cluster.tpu_worker() == 0 and not (joining or alone)
    with _giving_up_on_pod() if maybe_on_pod else contextlib.nullcontext():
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
        flag = _NAME_THE_COORDINATOR if cluster.in_open_mpi_5() else "--distributed"
        raise UserError(
            f"This is one of a job's {cluster.tasks()} tasks. To make them one run, add {flag}. "
            "If each does other work, add --hosts 1."
        )


def _check_joinable(coordinator: str | None) -> None:
    if not system.HANGUP_SIGNALS:  # Hosts are stopped together through POSIX signals.
        system.refuse_on_windows("Several hosts")
    if coordinator is None and cluster.in_open_mpi_5():
        raise UserError(
            f"Open MPI 5 does not tell the tasks where to meet. In place of --distributed, give "
            f"{_NAME_THE_COORDINATOR}."
        )


@contextlib.contextmanager
def _giving_up_on_pod() -> Iterator[None]:
    """Ends the process with advice if the TPU does not start in time.

    A pod's first host cannot be told from a single TPU VM, but its TPU waits for the other hosts.
    """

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
