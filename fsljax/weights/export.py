"""Our export: safetensors under our own names, with the version and config as JSON in the metadata."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.models import Backbone, BackboneConfig
from fsljax.weights.tensors import Tensors, Weights, named_tensors


def save_weights(
    backbone: Backbone, path: str | os.PathLike[str], splits: dict[str, Any] | None = None
) -> None:
    """Writes one file from which `load_weights` restores the backbone and its preprocessing.

    With its run's `splits`, evaluation can still tell which classes it was trained on.
    """
    import safetensors.numpy

    if not os.fspath(path).lower().endswith(".safetensors"):
        raise UserError(f"Cannot export to {path}: the name must end in .safetensors.")
    header = json.dumps(
        {"format": storage.FORMAT, "config": dataclasses.asdict(backbone.config), "splits": splits or {}}
    )
    storage.write_bytes(path, safetensors.numpy.save(named_tensors(backbone), {"fsljax": header}))


def read_export(tensors: Tensors, metadata: dict[str, str], path: Path) -> Weights:
    try:
        fields = storage.check_format(json.loads(metadata["fsljax"]), path)["config"]
    except (KeyError, json.JSONDecodeError) as error:
        raise UserError(f"The config in {path} is damaged. Export the backbone again.") from error
    return Weights(BackboneConfig.from_dict(fields), tensors)


def read_training_splits(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Of a source that `load_weights` accepts. Only our exports record any."""
    import safetensors

    path = Path(source).expanduser()
    if path.suffix.lower() != ".safetensors" or not path.is_file():
        return {}
    with safetensors.safe_open(path, "np") as file:
        return json.loads((file.metadata() or {}).get("fsljax", "{}")).get("splits", {})


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    import safetensors

    try:
        with safetensors.safe_open(path, "np") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path} as safetensors ({error}). Is it a whole copy?") from error
