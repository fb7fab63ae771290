"""Keeps other processes away from a place in a bucket, where there are no locks."""

import _thread
import contextlib
import itertools
import logging
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from fsljax.core import system
from fsljax.core.errors import InUse, StorageError
from fsljax.core.storage import files

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def lease(file: epath.Path, in_use: InUse, period: float = 10) -> Iterator[None]:
    """Holds the lease that is recorded in `file`, or raises `in_use` if another process does.

    The holder rewrites the file every `period` seconds. A process that finds the file watches it, and takes
    over only if it is not rewritten.

    A second process can get in during an outage, or by starting at the same moment. The one that then finds
    the other's token in the file stops without saving, as it would at Ctrl-C.
    """
    if not hasattr(signal, "SIGUSR2"):
        system.refuse_on_windows("A run, pack or classifier in a bucket", "a local folder")
    holder = uuid.uuid4().hex
    released, lost = threading.Event(), threading.Event()
    tokens = (f"{holder} {count}".encode() for count in itertools.count())

    def read_token() -> bytes | None:
        return files.read_bytes(file) if files.exists(file) else None

    def taken_over() -> bool:
        return not (read_token() or holder.encode()).startswith(holder.encode())

    def renew(interrupt: Callable[[], None]) -> None:
        failing = False
        while not released.wait(period):
            try:
                if taken_over():
                    break
                files.write_bytes(file, next(tokens))
                failing = False
            except StorageError as error:
                if not failing:
                    logger.warning("%s Trying again every %g seconds.", error, period)
                failing = True
        if not released.is_set():
            logger.error("Another process has taken over %s.", file.parent)
            lost.set()
            interrupt()

    if (seen := read_token()) is not None:
        logger.info("Checking that no other process is using %s.", file.parent)
        time.sleep(3 * period)
        if read_token() not in (seen, None):
            raise in_use
    files.write_bytes(file, next(tokens))
    try:
        with _interruptible() as interrupt:
            thread = threading.Thread(target=renew, args=[interrupt], daemon=True)
            thread.start()
            try:
                yield
            finally:
                released.set()
                thread.join(period)
    except KeyboardInterrupt:
        if not lost.is_set():
            raise
    finally:
        with contextlib.suppress(StorageError):  # A lease left behind costs the next holder a short wait.
            if not taken_over():
                files.remove(file)
    if lost.is_set():
        raise in_use


@contextlib.contextmanager
def _interruptible() -> Iterator[Callable[[], None]]:
    """Yields a function with which another thread can raise KeyboardInterrupt in the main thread.

    It uses SIGUSR2, because a detached run ignores SIGINT.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    before = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    try:
        yield lambda: _thread.interrupt_main(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before or signal.SIG_DFL)
