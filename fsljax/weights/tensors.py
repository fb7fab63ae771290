"""Between a backbone and its named tensors, under our names or PyTorch's."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.core.registry import code_fingerprint
from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.weights.names import Rule, torch_name

Tensors = dict[str, np.ndarray]

# What PyTorch models keep inside a backbone, yet features do not depend on. The last is Conv-4's aliases.
UNUSED = re.compile(r"num_batches_tracked$|mask_token$|position_ids$|^trunk\.\d\.trunk\.")


@dataclasses.dataclass
class Weights:
    config: BackboneConfig
    tensors: Tensors
    rules: Sequence[Rule] | None = None  # From our names to PyTorch's. None: names and axes are ours.
    trained_size: int = 0  # If it is not the config's.
    flaw: str = ""  # Why they cannot serve, even if they fit.


def assemble(weights: Weights, source: str) -> Backbone:
    """Fills an abstract backbone, so no initialiser is compiled or run."""
    config, rules = weights.config, weights.rules
    try:
        backbone = build_backbone(config, abstract=True)
    except UserError as error:
        raise UserError(f"Cannot use {source}: {error}") from error
    backbone.trained_size = weights.trained_size or config.image_size
    misfit = f"{source} does not hold the {config.name} that it seems to"
    used = set()

    def fill(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        name = _name(path)
        stored = name if rules is None else torch_name(name, rules)
        if stored not in weights.tensors:
            raise UserError(f"{misfit}: it lacks {stored}.")
        value = weights.tensors[stored]
        if rules is not None and name.endswith("kernel"):
            value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        if value.shape != (wanted.shape or (1,)):
            raise UserError(f"{misfit}: {stored} has the shape {weights.tensors[stored].shape}.")
        value = np.array(value, np.float32, order="C")
        if not np.isfinite(value).all():
            raise UserError(f"{stored} in {source} is not finite. Use a checkpoint from before it diverged.")
        used.add(stored)
        return jax.device_put(value.reshape(wanted.shape).astype(wanted.dtype, copy=False))

    nnx.update(backbone, jax.tree.map_with_path(fill, nnx.state(backbone)))
    # Heads may be left over. More layers inside the backbone would mean silently wrong features.
    parts = {name.partition(".")[0] for name in used}
    for name in weights.tensors:
        if name not in used and name.partition(".")[0] in parts and not UNUSED.search(name):
            raise UserError(f"{misfit}: it also has {name}.")
    if weights.flaw:
        raise UserError(f"{source} {weights.flaw}")
    return backbone


def named_tensors(backbone: Backbone) -> Tensors:
    """A scalar becomes a vector of one."""
    leaves = jax.tree.leaves_with_path(nnx.state(backbone))
    return {_name(path): np.ascontiguousarray(value, np.float32) for path, value in leaves}


def fingerprint(backbone: Backbone) -> str:
    """Identifies the feature space: weights, architecture, pooling, pixel statistics and a user's code.

    Input size, crop rule, dropout and the dtype of the computation do not enter.
    """
    config, tensors = backbone.config, named_tensors(backbone)
    shapes = {name: value.shape for name, value in tensors.items()}
    statistics = [float(value) for value in (*config.mean, *config.std)]
    design = [config.name, config.pooling, statistics, getattr(backbone, "heads", None), shapes]
    digest = hashlib.sha256(json.dumps(design, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    code = code_fingerprint(backbone)
    return digest.hexdigest()[:16] + (code and f"+{code}")


def same_fingerprint(stored: str, current: str) -> bool:
    """Format 1 did not record the code of a user's backbone, so there the weights alone decide."""
    return stored == current or stored == str(current).partition("+")[0]


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(tuple(key for key in path if hasattr(key, "key")), simple=True, separator=".")
