"""Reads and writes JSON and npz files that carry a format version and a checksum.

Format 1 had no checksum.
"""

import json
import zipfile
import zlib
from typing import IO, Any

import numpy as np
from etils import epath

from fsljax.core.errors import DamagedFile, UserError
from fsljax.core.storage import files

FORMAT = 2


def damaged(path: epath.PathLike, reason: str) -> DamagedFile:
    """Returns the error to raise for a damaged file."""
    return DamagedFile(f"{path} is damaged: {reason}. Restore it from a copy, or make it again.")


class Stored(dict[str, Any]):
    """A dictionary that was read from a file. A missing key raises an error that names the file."""

    path: epath.PathLike = "A stored file"

    @classmethod
    def of(cls, path: epath.PathLike, content: dict[str, Any]) -> "Stored":
        self = cls(content)
        self.path = path
        return self

    def __missing__(self, key: str) -> Any:
        raise damaged(self.path, f"it lacks {key!r}")


def checksum(array: Any) -> str:
    """Returns the CRC-32 of an array's dtype, shape and values."""
    array = np.asarray(array)
    start = zlib.crc32(f"{array.dtype} {array.shape}".encode())
    return f"{zlib.crc32(array.ravel().view(np.uint8).data, start):08x}"


def _json_checksum(content: dict[str, Any]) -> str:
    """Returns the CRC-32 of the parsed values, so that indentation and line endings do not affect it."""
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def dumps_with_checksum(content: dict[str, Any], indent: int | None = None) -> str:
    """Returns `content` as JSON with the format version and a checksum, which also covers the version."""
    content = {"format": FORMAT} | {k: v for k, v in content.items() if k not in ("format", "checksum")}
    return json.dumps(content | {"checksum": _json_checksum(json.loads(json.dumps(content)))}, indent=indent)


def loads_with_checksum(text: str | bytes, path: epath.PathLike, advice: str = "") -> dict[str, Any]:
    """Parses and checks the JSON that `dumps_with_checksum` wrote, or JSON of format 1.

    The result keeps the version, under "format". `advice` is added to the message if the checksum is wrong.
    """
    try:
        content = json.loads(text, object_hook=lambda values: Stored.of(path, values))
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its JSON cannot be parsed") from error
    # The checksum is checked before the version, since one flipped bit turns a 2 into a 3. Later formats must
    # therefore keep this checksum.
    if isinstance(content, dict) and "checksum" in content:
        # A null checksum marks a deliberate edit. Accidental damage would not produce one.
        if content.pop("checksum") not in (None, _json_checksum(content)):
            raise DamagedFile(f"{damaged(path, 'its checksum does not match')}{advice}")
    elif check_format(content, path)["format"] > 1:
        raise damaged(path, "it lacks its checksum")
    return check_format(content, path)


def check_format(content: Any, path: epath.PathLike) -> dict[str, Any]:
    """Returns `content` if it has a format version that this release can read, and otherwise raises."""
    if not isinstance(content, dict) or not isinstance(content.get("format"), int) or content["format"] < 1:
        raise DamagedFile(f"{path} is damaged, or was not written by fsljax: it has no format version.")
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, newer than this fsljax reads. Upgrade.")
    return content


def write_json(path: epath.PathLike, content: dict[str, Any]) -> None:
    files.write_bytes(path, dumps_with_checksum(content, indent=1).encode() + b"\n")


def read_json(path: epath.PathLike) -> dict[str, Any]:
    return loads_with_checksum(files.read_bytes(path), path, ' If you edited it, set its "checksum" to null.')


def write_arrays(path: epath.PathLike, kind: str, header: dict[str, Any], **arrays: Any) -> None:
    """Writes an npz file that needs no pickle. Its entry `header` is JSON, with each array's checksum."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    text = dumps_with_checksum(
        {"kind": kind, **header, "checksums": {name: checksum(a) for name, a in arrays.items()}}
    )
    # In NumPy 2.0, `savez` cannot refuse to pickle, and leaves its archive open if a write fails.
    with files.writing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in {"header": np.asarray(text), **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def read_npz(path: epath.PathLike, kind: str, skip: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
    """Reads the arrays of any npz file, including another program's, and verifies the zip checksums.

    `kind` is used only in error messages. An array whose name starts with one of `skip` is neither read nor
    checked.
    """
    with files.reading(path) as stream:
        try:
            _check_zip(stream, skip)
            with np.lib.npyio.NpzFile(stream) as stored:
                return Stored.of(path, {name: stored[name] for name in stored if not name.startswith(skip)})
        except MemoryError:
            raise
        except Exception as error:  # zipfile raises many types, from OSError to NotImplementedError.
            # NumPy refused an array of objects, such as the strings of a pandas column.
            if "allow_pickle" in str(error):
                raise DamagedFile(
                    f"{path} holds Python objects, and loading those could run code. Save it again with "
                    "only arrays of numbers or text, such as `labels.astype(str)`."
                ) from error
            raise DamagedFile(f"{path} is damaged, or is not an fsljax {kind} file.") from error


def _check_zip(stream: IO[bytes], skip: tuple[str, ...]) -> None:
    """Raises BadZipFile for damage that NumPy would miss.

    NumPy can stop reading before it reaches an entry's CRC, and a damaged comment length hides entries.
    """
    with zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
        overlap = len({entry.header_offset for entry in entries}) < len(entries)
        if overlap or any(entry.comment for entry in entries):
            raise zipfile.BadZipFile
        for entry in entries:
            if not entry.filename.startswith(skip):
                with archive.open(entry) as content:
                    while content.read(2**20):  # zipfile checks the CRC when it reaches the end.
                        pass


def read_arrays(
    path: epath.PathLike, kind: str, skip: tuple[str, ...] = ()
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the header and arrays of a file from `write_arrays`, after checking its kind and checksums."""
    return checked_arrays(read_npz(path, kind, skip), path, kind, skip)


def checked_arrays(
    arrays: dict[str, np.ndarray], path: epath.PathLike, kind: str, skip: tuple[str, ...] = ()
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Does the checks of `read_arrays` on what `read_npz` returned, and takes the header out of `arrays`."""
    if "header" not in arrays:
        raise DamagedFile(f"{path} is damaged, or is not an fsljax {kind} file.")
    header = loads_with_checksum(str(arrays.pop("header")), path)
    if header["kind"] != kind:
        raise UserError(f"{path} is a {header['kind']} file, not a {kind} file.")
    if header["format"] > 1:
        for name, expected in header["checksums"].items():
            if not name.startswith(skip) and checksum(arrays[name]) != expected:
                raise damaged(path, f"the checksum of {name!r} does not match")
        del header["checksums"]
    return header, arrays
