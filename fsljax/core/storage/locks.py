"""Lets one process at a time read, change and write back a file or folder."""

import contextlib
import hashlib
import logging
import os
import pathlib
import stat
import threading
from collections.abc import Iterator

from etils import epath

from fsljax.core.errors import InUse
from fsljax.core.storage import files, leases
from fsljax.core.storage.temporary import removed_afterwards

logger = logging.getLogger(__name__)

_held: set[tuple[int, str]] = set()  # The thread and the path of each lock that this process holds.


@contextlib.contextmanager
def locked(path: epath.PathLike, wait: bool = True) -> Iterator[None]:
    """Within this context, no other process or thread is within `locked` for the same file or folder.

    Enter it before reading what you will change, and leave it after writing. `path` need not exist, and a
    thread may enter again for a path that it already holds. Code that only reads needs no lock, because
    writes are atomic.

    If another holds the lock, this waits for it, or raises `InUse` if `wait` is false. The lock is a hidden
    file beside `path`, which is removed afterwards. One that a killed process leaves behind blocks nobody.

    A bucket has no locks. There, processes on this machine wait for each other, and a lease raises `InUse`
    on other machines.
    """
    target = files.locate(path)
    if not files.in_bucket(target):
        target = epath.Path(os.path.realpath(target))
    holder = threading.get_ident(), str(target)
    found = files.look_up(path)
    if holder in _held or (found and found[0] not in (stat.S_IFREG, stat.S_IFDIR)):  # A pipe or a device.
        yield
        return
    beside = target.with_name(f".{target.name[:60]}.lock")  # A longer name could pass the system's limit.
    with contextlib.ExitStack() as stack:
        if files.in_bucket(target):
            name = hashlib.sha256(os.fsencode(target)).hexdigest()[:32]
            stack.enter_context(_file_lock(files.cache_folder() / f"{name}.lock", path, wait))
            stack.enter_context(leases.lease(beside, _in_use(path)))
        else:
            stack.enter_context(_file_lock(pathlib.Path(beside), path, wait))
        _held.add(holder)
        stack.callback(_held.discard, holder)
        yield


@contextlib.contextmanager
def _file_lock(file: pathlib.Path, path: epath.PathLike, wait: bool) -> Iterator[None]:
    """Holds a lock on the local `file` on behalf of `path`. The kernel releases it if the process dies."""
    import filelock

    lock = filelock.FileLock(file)
    with files.translated("lock", path):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            if not wait:
                raise _in_use(path) from None
            logger.info("Waiting for another command that is changing %s.", path)
            held = lock.acquire()
    # The file is removed before the release. filelock then makes anyone who had opened it start again.
    with held, removed_afterwards(file):
        yield


def _in_use(path: epath.PathLike) -> InUse:
    return InUse(f"Another command is writing {path}. Wait for it to end.")
