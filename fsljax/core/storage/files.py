"""Looks up, reads and writes files on a disk or in a bucket.

A failed request raises StorageError. It is never mistaken for a missing file.
"""

import contextlib
import errno
import functools
import hashlib
import io
import logging
import os
import pathlib
import re
import shutil
import stat
import traceback
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

from etils import epath

from fsljax.core.errors import StorageError, UserError
from fsljax.core.storage.temporary import filling_temporary_folder, removed_afterwards, temporary_folder

logger = logging.getLogger(__name__)

_CLIENTS = {"fsspec", "gcsfs"}
_ABSENT = (FileNotFoundError, NotADirectoryError)


def locate(path: epath.PathLike) -> epath.Path:
    """Returns a local path as an absolute one, with `~` expanded, and a bucket's URL unchanged."""
    return epath.Path(path if in_bucket(path) else os.path.abspath(os.path.expanduser(path)))


def in_bucket(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def _bucket(path: epath.Path) -> Any:
    """Returns the fsspec client that epath, and therefore Orbax, uses unless it has chosen TensorFlow's.

    Other users of fsspec have their own.
    """
    from etils.epath.backend import fsspec_backend

    client = fsspec_backend.fs(path)
    # gcsfs would cache listings for ever, and so never see what another host writes.
    client.dircache.use_listings_cache = False
    client.dircache.clear()
    return client


def is_storage_error(error: BaseException) -> bool:
    """Returns whether an error came from a disk or a bucket.

    Besides OSError, gcsfs raises HttpError, ValueError and its dependencies' errors, so an error also counts
    if its type or its traceback belongs to gcsfs or fsspec. Where TensorFlow is installed, epath may reach
    buckets through it, and its errors are not OSError either.
    """
    if isinstance(error, UserError | MemoryError) or not isinstance(error, Exception):
        return isinstance(error, StorageError)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = {module.partition(".")[0] for module in (type(error).__module__, *modules)}
    return isinstance(error, OSError) or bool(packages & _CLIENTS) or {"etils", "tensorflow"} <= packages


@contextlib.contextmanager
def translated(verb: str, path: epath.PathLike) -> Iterator[None]:
    """Turns the errors of a disk or a bucket into "Cannot <verb> <path>: <reason>."."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not is_storage_error(error):
            raise
        absent = os.strerror(errno.ENOENT) if isinstance(error, FileNotFoundError) else ""
        reason = getattr(error, "strerror", None) or absent or str(error) or type(error).__name__
        raise StorageError(f"Cannot {verb} {path}: {' '.join(reason.split()).rstrip('.')}.") from error


def look_up(path: epath.PathLike) -> tuple[int, int] | None:
    """Returns the file type (as `stat.S_IFMT` gives it) and size at `path`, or None if nothing is there.

    This avoids epath's `is_dir` and `walk`, which also report a lost connection or a refusal as absence.
    """
    path = locate(path)
    with translated("look up", path), contextlib.suppress(*_ABSENT):
        if in_bucket(path):
            about = _bucket(path).info(str(path))
            return stat.S_IFDIR if about["type"] == "directory" else stat.S_IFREG, about["size"]
        status = os.stat(path)
        return stat.S_IFMT(status.st_mode), status.st_size
    return None


def exists(path: epath.PathLike) -> bool:
    return look_up(path) is not None


def is_dir(path: epath.PathLike) -> bool:
    found = look_up(path)
    return found is not None and found[0] == stat.S_IFDIR


def entries(folder: epath.PathLike) -> tuple[list[str], list[str]]:
    """Returns the sorted names of a folder's subfolders and of its files. A missing folder has neither."""
    folder = locate(folder)
    found: dict[str, bool] = {}
    with translated("list", folder), contextlib.suppress(*_ABSENT):
        if in_bucket(folder):
            # A file appears in its own listing, and so does a folder made in the Cloud Console.
            itself = str(folder).rpartition("://")[2]
            for about in _bucket(folder).ls(str(folder), detail=True):
                if (name := about["name"].rstrip("/")) != itself:
                    found[name.rpartition("/")[2]] = about["type"] == "directory"
        else:
            with os.scandir(folder) as listing:
                found = {entry.name: entry.is_dir() for entry in listing}
    names = sorted(found)
    return [name for name in names if found[name]], [name for name in names if not found[name]]


def remove(path: epath.PathLike) -> None:
    """Removes a file, if it is there."""
    path = locate(path)
    with translated("remove", path), contextlib.suppress(FileNotFoundError):
        if in_bucket(path):
            _bucket(path).rm_file(str(path))
        else:
            os.remove(str(path))


def read_bytes(path: epath.PathLike, limit: int | None = None) -> bytes:
    """Reads a whole file, or its first `limit` bytes."""
    file = locate(path)
    with translated("read", path):
        if in_bucket(file):
            return _bucket(file).cat_file(str(file), end=limit)
        with open(file, "rb") as stream:
            return stream.read(limit)


@contextlib.contextmanager
def reading(path: epath.PathLike) -> Iterator[IO[bytes]]:
    """Opens a file as a binary stream.

    A file in a bucket is downloaded whole first, so that no parser mistakes a lost connection for damage.
    """
    file = locate(path)
    with contextlib.ExitStack() as stack:
        with translated("read", path):
            local = str(file)
            if in_bucket(file):
                local = str(stack.enter_context(temporary_folder()) / "download")
                with filling_temporary_folder():
                    _bucket(file).get_file(str(file), local)
            stream = stack.enter_context(open(local, "rb"))
        yield stream


def cache_folder() -> pathlib.Path:
    """Returns the user's folder for files that fsljax can make or download again."""
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fsljax").expanduser()


def local_copy(path: epath.PathLike, version: str | None = None) -> pathlib.Path:
    """Returns a local path to the file, first downloading it into the user's cache if it is in a bucket.

    The file is downloaded only once, however many processes ask for it. `version` must change whenever the
    content does. By default it is the version that the bucket reports.
    """
    path = locate(path)
    if not in_bucket(path):
        return pathlib.Path(path)
    import filelock

    with translated("fetch", path):
        version = version or _bucket(path).ukey(str(path))
    cache = cache_folder()
    folder = cache / hashlib.sha256(os.fsencode(f"{path}\n{version}")).hexdigest()[:32]
    copy = folder / path.name
    with translated("fetch", f"{path} into {cache}"):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock"):
            if not copy.exists():
                logger.info("Fetching %s.", path)
                with removed_afterwards(folder / ".partial") as partial:
                    _bucket(path).get_file(str(path), str(partial))
                    partial.replace(copy)
    return copy


@contextlib.contextmanager
def writing(path: epath.PathLike, text: bool = False) -> Iterator[IO[Any]]:
    """Opens a stream for an atomic write: the content appears at `path` whole, or not at all.

    A pipe or a device instead receives the content as it is written. Text is encoded as UTF-8 in any locale,
    and a file name in the text that is not UTF-8 keeps its bytes.

    Only a failure to write is reported as one. Any other error in the block is passed on as it is.
    """
    check_names_a_file(path)
    file = locate(path)
    as_write_error = functools.partial(translated, "write", path)
    with contextlib.ExitStack() as stack:
        with as_write_error():
            descriptor = stack.enter_context(_descriptor(file))
        raw = _Output(descriptor, filling_temporary_folder if in_bucket(file) else as_write_error)
        stream: IO[Any] = io.BufferedWriter(raw)
        if text:
            stream = io.TextIOWrapper(stream, "utf-8", errors="surrogateescape", newline="")
        with stream:
            yield stream
        with as_write_error():
            stack.close()


@contextlib.contextmanager
def writing_by_name(path: epath.PathLike) -> Iterator[pathlib.Path]:
    """Is like `writing`, but yields a local path, for a library that opens its output itself.

    For a bucket that path is in the temporary folder, and otherwise it is beside `path`.
    """
    file = locate(path)
    with translated("write", path), contextlib.ExitStack() as stack:
        if in_bucket(file):
            local = stack.enter_context(_uploading(file))
            stack.enter_context(filling_temporary_folder())
        else:
            local = stack.enter_context(_replacing(pathlib.Path(os.path.realpath(file))))
        yield local


def is_partial(name: str) -> bool:
    """Returns whether a file's name is that of an atomic write which has not finished."""
    return re.fullmatch(r"\.[0-9a-f]{32}\.partial", name) is not None


def check_names_a_file(path: epath.PathLike) -> None:
    """Raises UserError if `path` is written as a folder's, as `sorted/` is. `locate` would drop the slash."""
    if os.path.basename(path) in ("", os.curdir, os.pardir):
        raise UserError(
            f"{path} names a folder, but this output is one file. Give the file a name, as in "
            f"{os.path.join(path, 'NAME')}."
        )


def write_bytes(path: epath.PathLike, content: bytes) -> None:
    with writing(path) as stream:
        stream.write(content)


def standard_stream(path: epath.PathLike) -> int | None:
    """Returns 1 or 2 if `path` is the target of standard output or error, and otherwise None.

    This recognises /dev/stdout even after `>> log` has made it a regular file.
    """
    for descriptor in 1, 2:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


class _Output(io.FileIO):
    """A raw stream that makes each write within a context, which gives a failure its message."""

    def __init__(self, descriptor: int, reporting: Callable[[], contextlib.AbstractContextManager[None]]):
        super().__init__(descriptor, "w", closefd=False)
        self._reporting = reporting

    def write(self, content: Any) -> int:
        with self._reporting():
            return super().write(content)


@contextlib.contextmanager
def _descriptor(path: epath.Path) -> Iterator[int]:
    """Yields a descriptor for writing to a bucket, a standard stream, a pipe or device, or a local file."""
    if in_bucket(path):
        with _uploading(path) as local, open(local, "wb") as file:
            yield file.fileno()
    elif standard := standard_stream(path):
        yield standard
    elif (found := look_up(path)) and found[0] != stat.S_IFREG:
        with open(path, "wb") as device:
            yield device.fileno()
    else:
        with _replacing(pathlib.Path(os.path.realpath(path))) as partial, open(partial, "wb") as file:
            yield file.fileno()


@contextlib.contextmanager
def _uploading(path: epath.Path) -> Iterator[pathlib.Path]:
    """Yields the path of a temporary file, and uploads the file if the block succeeds.

    An upload is atomic, whereas gcsfs's streams commit what they have when an error closes them.
    """
    with temporary_folder() as folder:
        yield folder / "upload"
        _bucket(path).put_file(str(folder / "upload"), str(path))


@contextlib.contextmanager
def _replacing(target: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields the path of an empty temporary file, and renames the file to `target` if the block succeeds."""
    existed = target.exists()
    if existed and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "It is read-only")
    target.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o600 if existed else 0o666
    with removed_afterwards(target.with_name(f".{uuid.uuid4().hex}.partial")) as partial:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield partial
            if existed:
                _copy_permissions(target, partial)
            os.fsync(file)  # Without this, a power cut can leave the new name on a file of zeros.
        partial.replace(target)


def _copy_permissions(old: pathlib.Path, new: pathlib.Path) -> None:
    """Gives `new` the owner, group and permissions of `old`, as far as the system allows.

    Only root may change a file's owner, and some mounted disks have no permissions.
    """
    status = old.stat()
    if hasattr(os, "chown"):  # Windows lacks it.
        with contextlib.suppress(OSError):
            os.chown(new, uid=-1, gid=status.st_gid)
        with contextlib.suppress(OSError):
            os.chown(new, uid=status.st_uid, gid=-1)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)  # This also copies the access control list.
        os.utime(new)
        # The group could not be kept, so the new group gets only the permissions that everyone has.
        if new.stat().st_gid != status.st_gid:
            new.chmod(status.st_mode & ~stat.S_IRWXG | (status.st_mode & stat.S_IRWXO) << 3)
