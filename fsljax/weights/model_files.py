"""Finds and reads the files of a model that timm or transformers has saved."""

import json
from pathlib import PurePosixPath

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.weights.export import SUFFIX, read_safetensors
from fsljax.weights.preprocessing import Settings
from fsljax.weights.tensors import Tensors
from fsljax.weights.torch_file import read_torch

CONFIG, PREPROCESSOR, PROCESSOR = "config.json", "preprocessor_config.json", "processor_config.json"
TOKENIZER = "tokenizer.json"
# The files that may hold the weights or list their shards, in order of preference.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def find_weights(folder: epath.Path, source: str) -> epath.Path:
    """Returns the file in a model's folder that holds its weights, or lists their shards."""
    if not storage.exists(folder / CONFIG):
        raise UserError(f"{source} has no {CONFIG}. Give a run, a model's folder or a weights file.")
    for name in WEIGHTS:
        if storage.exists(folder / name):
            return folder / name
    raise UserError(
        f"{source} has no {WEIGHTS[0]} or {WEIGHTS[2]}, whole or in shards. If its weights have another "
        "name, give the path of that file."
    )


def shard_names(path: epath.PathLike) -> list[str]:
    """Returns the names of the files that an index lists. A file that is no index lists none."""
    if not str(path).endswith(".index.json"):
        return []
    listed = read_settings(path).get("weight_map")
    if not isinstance(listed, dict) or any(PurePosixPath(str(name)).name != name for name in listed.values()):
        raise UserError(f"{path} does not list shards in its own folder. Save the model again.")
    return sorted(set(listed.values()))


def read_entries(path: epath.Path, skip: str = "text_model.") -> dict[str, Tensors]:
    """Returns the tensors of a safetensors file, a `torch.save` file or an index, as `read_torch` does.

    Tensors whose names start with `skip` are not needed, and may be left out.
    """
    if shards := shard_names(path):
        tensors: Tensors = {}
        for name in shards:
            if not storage.exists(path.parent / name):
                raise UserError(f"{path} lists {name}, which is missing. Copy the model's whole folder.")
            tensors |= _read_file(path.parent / name, skip)[""]
        return {"": tensors}
    return _read_file(path, skip)


def _read_file(path: epath.Path, skip: str) -> dict[str, Tensors]:
    if path.suffix.lower() == SUFFIX:
        return {"": read_safetensors(path, skip=skip)}
    return read_torch(storage.local_copy(path))


def read_settings(path: epath.PathLike) -> Settings:
    """Reads a JSON file of settings."""
    content = storage.read_bytes(path)
    try:
        return dict(json.loads(content))
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot read {path} as a model's settings: {error}.") from error


def optional_settings(path: epath.Path) -> Settings:
    """Reads a JSON file of settings, or returns none if there is no such file."""
    return read_settings(path) if storage.exists(path) else {}
