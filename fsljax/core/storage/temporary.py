"""Tracks temporary files and folders, so that they are removed even when a signal ends the process."""

import contextlib
import errno
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

from fsljax.core.errors import StorageError

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_unfinished: set[pathlib.Path] = set()


@contextlib.contextmanager
def removed_afterwards(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Removes the file or folder at `path` when the block ends, or when `discard_unfinished` is called."""
    _unfinished.add(path)
    try:
        yield path
    finally:
        _remove(path)
        _unfinished.discard(path)


def discard_unfinished() -> None:
    """Removes this process's temporary files, before an exit that skips `finally`."""
    for path in list(_unfinished):
        _remove(path)


@contextlib.contextmanager
def temporary_folder() -> Iterator[pathlib.Path]:
    """Yields a new folder inside the system's temporary folder, and removes it afterwards."""
    with filling_temporary_folder():
        folder = pathlib.Path(tempfile.mkdtemp(prefix="fsljax-"))
    with removed_afterwards(folder):
        yield folder


@contextlib.contextmanager
def filling_temporary_folder() -> Iterator[None]:
    """Blames a lack of room within the block on the temporary folder, which may have a disk of its own."""
    try:
        yield
    except Exception as error:
        # The text is matched because libraries in C++ give the system's message but no error number.
        if not any(os.strerror(number) in str(error) for number in _NO_ROOM):
            raise
        raise StorageError(
            f"The temporary folder {tempfile.gettempdir()} is full. Make room there, or set TMPDIR to "
            "another folder."
        ) from error


def _remove(path: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
