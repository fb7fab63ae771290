"""Checks, before long work starts, that an output can be written and will overwrite nothing unrelated."""

import codecs
import os
import stat

from etils import epath

from fsljax.core.errors import StorageError, UserError
from fsljax.core.storage import files, formats

_RUN_FILE_PREFIXES = ("results", "bank.", "config.json", "data.json", "metrics.jsonl")


def check_replaceable(path: epath.PathLike | None, kind: str | None = None, start: str | None = None) -> None:
    """Raises UserError unless an output may be written to `path`.

    An output may replace an empty file or, if `kind` is given, an earlier file of that kind. A text file is
    recognised by beginning with `start`, an npz file by its header, and a JSON file by having `kind` as a key
    or as the value of "kind".
    """
    if not path:
        return
    files.check_names_a_file(path)
    file = files.locate(path)
    form, size = files.look_up(file) or (stat.S_IFREG, 0)
    if form == stat.S_IFDIR:
        raise UserError(f"{path} exists and is a folder. Choose another name.")
    if form != stat.S_IFREG or files.standard_stream(file):
        return  # A pipe or a device.
    if not files.in_bucket(file):
        file = epath.Path(os.path.realpath(file))
        _check_writable(file, path)
    if not size:
        return
    if kind is None:
        raise UserError(f"{path} exists. Choose another name, or remove it.")
    if not start and file.name.startswith(_RUN_FILE_PREFIXES) and files.exists(file.parent / "data.json"):
        raise UserError(f"{path} belongs to the run in {file.parent}. Choose another name.")
    if not _is_of_kind(file, kind, start):
        raise UserError(f"{path} exists and is not an fsljax {kind} file. Choose another name.")


def _check_writable(file: epath.Path, path: epath.PathLike) -> None:
    folder = next(parent for parent in file.parents if files.exists(parent))
    if not files.is_dir(folder):
        raise StorageError(f"Cannot write {path}: {folder} is not a folder.")
    for place in folder, file:
        if files.exists(place) and not os.access(place, os.W_OK):
            raise StorageError(f"Cannot write {path}: {place} is read-only.")


def _is_of_kind(file: epath.Path, kind: str, start: str | None) -> bool:
    head = files.read_bytes(file, 1024).removeprefix(codecs.BOM_UTF8)  # Spreadsheets add a byte order mark.
    if start:
        return head.replace(b"\r\n", b"\n").startswith(start.encode())
    try:
        if head.startswith(b"{"):
            content = formats.read_json(file)
            return kind in content or content.get("kind") == kind
        return head.startswith(b"PK") and bool(formats.read_arrays(file, kind))
    except StorageError:
        raise
    except UserError:
        return False
