"""Keeps a second run out of a folder, without ever leaving a stale lock for the user to remove."""

import contextlib
from collections.abc import Iterator

import filelock
from etils import epath

from fsljax.core import storage
from fsljax.core.errors import InUse
from fsljax.core.storage import leases


def exclusive(folder: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Returns a context that holds the folder's lock. Entering it raises InUse if another run does."""
    return lease(folder) if storage.in_bucket(folder) else file_lock(folder)


def _busy(folder: epath.Path) -> InUse:
    return InUse(f"Another run is using {folder}. Wait for it, or use another --workdir.")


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


def lease(folder: epath.Path, period: float = 10) -> contextlib.AbstractContextManager[None]:
    """Returns a context that holds a lease on a folder in a bucket, and renews it every `period` seconds."""
    return leases.lease(folder / ".lease", _busy(folder), period)
