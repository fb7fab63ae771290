"""Keeps a second run out of a folder, without ever leaving a stale lock for the user to remove."""

import contextlib
import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError

logger = logging.getLogger(__name__)


def _busy(folder: epath.Path) -> UserError:
    return UserError(f"Another run is using {folder}. Wait for it, or use another --workdir.")


@contextlib.contextmanager
def file_lock(folder: epath.Path) -> Iterator[None]:
    """The kernel drops this lock when its process dies."""
    with open(folder / ".lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(folder) from None
        yield


@contextlib.contextmanager
def lease(folder: epath.Path, period: float = 10) -> Iterator[None]:
    """A bucket has no locks. The holder rewrites a file every `period`; a newcomer watches for a change.

    Two runs that start within a moment of each other can both get in.
    """
    file, released = folder / ".lease", threading.Event()
    if file.exists():
        logger.info("Checking that no other run is using %s.", folder)
        seen = file.read_text()
        time.sleep(3 * period)
        if file.exists() and file.read_text() != seen:
            raise _busy(folder)

    def renew() -> None:
        while not released.wait(period):
            file.write_text(uuid.uuid4().hex)

    file.write_text(uuid.uuid4().hex)
    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        file.unlink(missing_ok=True)


def exclusive(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    return lease(folder) if storage.in_bucket(folder) else file_lock(folder)
