"""Writes and reads fsljax's export format.

An export is a safetensors file with fsljax's tensor names. Its metadata holds the config and checksums as
JSON.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from fsljax.core import settings, storage
from fsljax.core.errors import DamagedFile, UserError
from fsljax.models import Backbone, BackboneConfig
from fsljax.weights.tensors import Tensors, Weights, named_tensors

SUFFIX = ".safetensors"


def save_weights(
    backbone: Backbone, path: str | os.PathLike[str], splits: dict[str, Any] | None = None
) -> None:
    """Writes one file from which `load_weights` restores the backbone and its preprocessing.

    If the `splits` of the backbone's run are given, evaluation can still tell which classes it was trained
    on.
    """
    import safetensors.numpy

    if not os.fspath(path).lower().endswith(SUFFIX):
        raise UserError(f"Cannot export to {path}: the name must end in {SUFFIX}.")
    tensors = named_tensors(backbone)
    header = {
        "config": dataclasses.asdict(backbone.config),
        "trained_size": backbone.trained_size,
        "splits": splits or {},
        "checksums": _checksums(tensors),
    }
    storage.write_bytes(
        path, safetensors.numpy.save(tensors, {"fsljax": storage.dumps_with_checksum(header)})
    )


def read_header(path: epath.PathLike) -> dict[str, Any] | None:
    """Returns the metadata of an export, or None if the safetensors file is not an fsljax export."""
    with _opened(path) as file:
        text = (file.metadata() or {}).get("fsljax")
    return None if text is None else storage.loads_with_checksum(text, path)


def read_export(path: epath.PathLike, header: dict[str, Any]) -> Weights:
    """Reads and verifies the tensors and config of an export, given the result of `read_header`."""
    tensors = read_safetensors(path)
    if header["format"] > 1 and header["checksums"] != _checksums(tensors):
        raise storage.damaged(path, "the checksums of its tensors do not match")
    try:
        config = settings.convert("config", header["config"], BackboneConfig)
    except DamagedFile:
        raise
    except UserError as error:
        raise UserError(f"Cannot use {path}: {error}") from error
    return Weights(config, tensors, trained_size=header.get("trained_size", 0))


def read_training_splits(source: epath.PathLike) -> dict[str, Any]:
    """Returns the splits of the run that trained `source`, which is anything that `load_weights` accepts.

    Only fsljax's exports record splits, so the result is empty for any other source.
    """
    path = storage.locate(source)
    if path.suffix.lower() != SUFFIX or not storage.exists(path) or storage.is_dir(path):
        return {}
    return (read_header(path) or {}).get("splits", {})


def read_safetensors(path: epath.PathLike, skip: str | tuple[str, ...] = ()) -> Tensors:
    """Reads all tensors of a file, except those whose names start with `skip`."""
    with _opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if not name.startswith(skip)}


def _checksums(tensors: Tensors) -> dict[str, str]:
    return {name: storage.checksum(value) for name, value in tensors.items()}


@contextlib.contextmanager
def _opened(path: epath.PathLike) -> Iterator[Any]:
    import safetensors

    local = storage.local_copy(path)
    try:
        with storage.translated("read", path), safetensors.safe_open(local, "np") as file:
            yield file
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:
        # safetensors raises AttributeError or TypeError for a dtype that NumPy lacks.
        raise DamagedFile(f"Cannot read {path} as safetensors ({error}). Is it a whole copy?") from error
