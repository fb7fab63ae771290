"""Our export: safetensors under our own names, with the version and config as JSON in the metadata."""

import dataclasses
import json
import os
from pathlib import Path

from fsljax import storage
from fsljax.errors import UserError
from fsljax.models import Backbone, BackboneConfig
from fsljax.weights.tensors import Tensors, Weights, named_tensors


def save_weights(backbone: Backbone, path: str | os.PathLike[str]) -> None:
    """Writes one file from which `load_weights` restores the backbone and its preprocessing."""
    import safetensors.numpy

    if not os.fspath(path).lower().endswith(".safetensors"):
        raise UserError(f"Cannot export to {path}: the name must end in .safetensors.")
    header = json.dumps({"format": storage.FORMAT, "config": dataclasses.asdict(backbone.config)})
    storage.write_bytes(path, safetensors.numpy.save(named_tensors(backbone), {"fsljax": header}))


def read_export(tensors: Tensors, metadata: dict[str, str], path: Path) -> Weights:
    try:
        fields = storage.check_format(json.loads(metadata["fsljax"]), path)["config"]
    except (KeyError, json.JSONDecodeError) as error:
        raise UserError(f"The config in {path} is damaged. Export the backbone again.") from error
    return Weights(BackboneConfig.from_dict(fields), tensors)


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    import safetensors

    try:
        with safetensors.safe_open(path, "np") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path} as safetensors ({error}). Is it a whole copy?") from error
