"""Our stored formats: JSON and npz that carry a version and appear whole or not at all."""

import io
import json
import os
import zipfile
from typing import Any

import numpy as np
from etils import epath

from fsljax.core.errors import UserError

FORMAT = 1


def locate(path: epath.PathLike) -> epath.Path:
    """An absolute path, or a bucket's URL as it is."""
    if not in_bucket(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    import fsspec.config

    # gcsfs would cache listings for ever, and so never see what Orbax or another host writes.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(path)


def in_bucket(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def write_bytes(path: epath.PathLike, content: bytes) -> None:
    path = locate(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_json(path: epath.PathLike, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT, **content}, indent=1).encode() + b"\n")


def read_json(path: epath.PathLike) -> dict[str, Any]:
    try:
        return check_format(json.loads(locate(path).read_bytes()), path)
    except (OSError, UnicodeError, json.JSONDecodeError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error


def write_arrays(path: epath.PathLike, kind: str, header: dict[str, Any], **arrays: Any) -> None:
    """An npz file whose entry `header` holds JSON. Nothing in it needs pickle."""
    buffer = io.BytesIO()
    text = json.dumps({"format": FORMAT, "kind": kind, **header})
    np.savez(buffer, header=text, allow_pickle=False, **arrays)
    write_bytes(path, buffer.getvalue())


def read_arrays(path: epath.PathLike, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with locate(path).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            arrays = dict(stored)
        header = json.loads(str(arrays.pop("header")))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged, or is not an fsljax {kind} file.") from error
    if check_format(header, path).get("kind") != kind:
        raise UserError(f"{path} is a {header.get('kind')} file, not a {kind} file.")
    return header, arrays


def check_format(content: Any, path: epath.PathLike) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f"{path} was not written by fsljax: it has no format version.")
    if content["format"] > FORMAT:
        raise UserError(f"{path} has format {content['format']}, newer than this fsljax reads. Upgrade.")
    return content


def check_replaceable(path: epath.PathLike | None, kind: str) -> None:
    """Before long work: an output may replace an earlier one of its kind, and nothing else."""
    if not path or not (file := locate(path)).exists() or (file.is_file() and not file.stat().length):
        return
    if (file.parent / "data.json").exists() and file.name.startswith(("results", "bank.")):
        raise UserError(f"{path} belongs to the run in {file.parent}. Choose another name.")
    try:
        ours = "results" in read_json(file) if kind == "results" else read_arrays(file, kind)
    except UserError:
        ours = False
    if not ours:
        raise UserError(f"{path} exists and is not an fsljax {kind} file. Choose another name.")
