"""Keeps a second run out of a folder, without ever leaving a stale lock for the user to remove."""

import _thread
import contextlib
import itertools
import logging
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from fsljax.core import storage
from fsljax.core.errors import StorageError, UserError

logger = logging.getLogger(__name__)


def exclusive(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context that holds the folder's lock. Entering it raises UserError if another run does."""
    return lease(folder) if storage.in_bucket(folder) else file_lock(folder)


def _busy(folder: epath.Path) -> UserError:
    return UserError(f"Another run is using {folder}. Wait for it, or use another --workdir.")


@contextlib.contextmanager
def file_lock(folder: epath.Path) -> Iterator[None]:
    """Locks a local folder. The kernel releases the lock if the process dies."""
    with storage.translated("write in", folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise _busy(folder) from None
    with held:
        yield


@contextlib.contextmanager
def lease(folder: epath.Path, period: float = 10) -> Iterator[None]:
    """Holds a lease on a folder in a bucket, where there are no locks.

    The holder rewrites a file every `period` seconds. A new run that finds the file watches it, and takes
    over only if it is not rewritten.

    A second run can get in during an outage, or by starting at the same moment. The run that then finds the
    other's token in the file stops without saving, as it would at Ctrl-C.
    """
    file, holder = folder / ".lease", uuid.uuid4().hex
    released, lost = threading.Event(), threading.Event()
    tokens = (f"{holder} {count}".encode() for count in itertools.count())

    def read_token() -> bytes | None:
        return storage.read_bytes(file) if storage.exists(file) else None

    def taken_over() -> bool:
        return not (read_token() or holder.encode()).startswith(holder.encode())

    def renew(interrupt: Callable[[], None]) -> None:
        failing = False
        while not released.wait(period):
            try:
                if taken_over():
                    break
                storage.write_bytes(file, next(tokens))
                failing = False
            except StorageError as error:
                if not failing:
                    logger.warning("%s Trying again every %g seconds.", error, period)
                failing = True
        if not released.is_set():
            logger.error("Another run has taken over %s.", folder)
            lost.set()
            interrupt()

    if (seen := read_token()) is not None:
        logger.info("Checking that no other run is using %s.", folder)
        time.sleep(3 * period)
        if read_token() not in (seen, None):
            raise _busy(folder)
    storage.write_bytes(file, next(tokens))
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
        with contextlib.suppress(StorageError):  # A lease left behind costs the next run a short wait.
            if not taken_over():
                storage.remove(file)
    if lost.is_set():
        raise _busy(folder)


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
