"""Our stored formats: JSON and npz that carry a version and a checksum. Format 1 had no checksum."""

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
    return DamagedFile(f"{path} is damaged: {reason}. Restore it from a copy, or make it again.")


class Stored(dict[str, Any]):
    """What was read from a file. To ask for a key that it lacks is an error that names the file."""

    path: epath.PathLike = "A stored file"

    @classmethod
    def of(cls, path: epath.PathLike, content: dict[str, Any]) -> "Stored":
        self = cls(content)
        self.path = path
        return self

    def __missing__(self, key: str) -> Any:
        raise damaged(self.path, f"it lacks {key!r}")


def checksum(array: Any) -> str:
    """The CRC-32 of an array's type, shape and values."""
    array = np.asarray(array)
    start = zlib.crc32(f"{array.dtype} {array.shape}".encode())
    return f"{zlib.crc32(array.ravel().view(np.uint8).data, start):08x}"


def _json_checksum(content: dict[str, Any]) -> str:
    """Of the values, so that other indentation or line ends do no harm."""
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def sealed(content: dict[str, Any], indent: int | None = None) -> str:
    """JSON with the format's version, and a checksum that covers the version too."""
    content = {"format": FORMAT} | {k: v for k, v in content.items() if k not in ("format", "checksum")}
    return json.dumps(content | {"checksum": _json_checksum(json.loads(json.dumps(content)))}, indent=indent)


def unsealed(text: str | bytes, path: epath.PathLike, advice: str = "") -> dict[str, Any]:
    """The checked content of `sealed` text, or of format 1's. Its version stays, under "format"."""
    try:
        content = json.loads(text, object_hook=lambda values: Stored.of(path, values))
    except (ValueError, RecursionError) as error:
        raise damaged(path, "its JSON cannot be parsed") from error
    # Before the version is believed, since a flipped bit makes a 3 of a 2. Later formats must keep this rule.
    if isinstance(content, dict) and "checksum" in content:
        if content.pop("checksum") not in (None, _json_checksum(content)):  # No accident makes it null.
            raise DamagedFile(f"{damaged(path, 'its checksum does not match')}{advice}")
    elif check_format(content, path)["format"] > 1:
        raise damaged(path, "it lacks its checksum")
    return check_format(content, path)


def check_format(content: Any, path: epath.PathLike) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int) or content["format"] < 1:
        raise DamagedFile(f"{path} is damaged, or was not written by fsljax: it has no format version.")
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, newer than this fsljax reads. Upgrade.")
    return content


def write_json(path: epath.PathLike, content: dict[str, Any]) -> None:
    files.write_bytes(path, sealed(content, indent=1).encode() + b"\n")


def read_json(path: epath.PathLike) -> dict[str, Any]:
    return unsealed(files.read_bytes(path), path, ' If you edited it, set its "checksum" to null.')


def write_arrays(path: epath.PathLike, kind: str, header: dict[str, Any], **arrays: Any) -> None:
    """An npz file whose entry `header` holds JSON, with each array's checksum. Nothing in it needs pickle."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    text = sealed({"kind": kind, **header, "checksums": {name: checksum(a) for name, a in arrays.items()}})
    with files.writing(path) as stream:
        np.savez(stream, header=text, allow_pickle=False, **arrays)


def read_npz(path: epath.PathLike, kind: str) -> dict[str, np.ndarray]:
    """The arrays of any npz file, ours or not, checked as far as the zip format allows."""
    with files.reading(path) as stream:
        try:
            _check_zip(stream)
            with np.lib.npyio.NpzFile(stream) as stored:
                return Stored.of(path, dict(stored))
        except MemoryError:
            raise
        except Exception as error:  # zipfile has many, from OSError to NotImplementedError.
            if "allow_pickle" in str(error):  # NumPy's refusal, as of the strings in a pandas column.
                raise DamagedFile(
                    f"{path} holds Python objects, and loading those could run code. Save it again with "
                    "only arrays of numbers or text, such as `labels.astype(str)`."
                ) from error
            raise DamagedFile(f"{path} is damaged, or is not an fsljax {kind} file.") from error


def _check_zip(stream: IO[bytes]) -> None:
    """NumPy can stop reading short of an entry's CRC, and a comment of the wrong length hides entries."""
    with zipfile.ZipFile(stream) as archive:
        entries = archive.infolist()
        overlap = len({entry.header_offset for entry in entries}) < len(entries)
        if overlap or any(entry.comment for entry in entries) or archive.testzip():
            raise zipfile.BadZipFile


def read_arrays(path: epath.PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    arrays = read_npz(path, kind)
    if "header" not in arrays:
        raise DamagedFile(f"{path} is damaged, or is not an fsljax {kind} file.")
    header = unsealed(str(arrays.pop("header")), path)
    if header["kind"] != kind:
        raise UserError(f"{path} is a {header['kind']} file, not a {kind} file.")
    if header["format"] > 1:
        for name, expected in header["checksums"].items():
            if checksum(arrays[name]) != expected:
                raise damaged(path, f"the checksum of {name!r} does not match")
        del header["checksums"]
    return header, arrays
