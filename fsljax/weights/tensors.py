"""Between a backbone and its named tensors, under our names or PyTorch's."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.weights.names import Rule, torch_name

Tensors = dict[str, np.ndarray]

# What PyTorch models keep inside a backbone, yet features do not depend on. The last is Conv-4's aliases.
UNUSED = re.compile(r"num_batches_tracked$|mask_token$|^trunk\.\d\.trunk\.")


@dataclasses.dataclass
class Weights:
    config: BackboneConfig
    tensors: Tensors
    rules: Sequence[Rule] | None = None  # From our names to PyTorch's. None: names and axes are ours.


def assemble(weights: Weights, source: str) -> Backbone:
    """Fills an abstract backbone, so no initialiser is compiled or run."""
    config, rules = weights.config, weights.rules
    backbone = build_backbone(config, abstract=True)
    misfit = f"{source} does not hold the {config.name} that it seems to"
    used = set()
    for name, variable in _variables(backbone):
        stored = name if rules is None else torch_name(name, rules)
        if stored not in weights.tensors:
            raise UserError(f"{misfit}: it lacks {stored}.")
        value = weights.tensors[stored]
        if rules is not None and name.endswith("kernel"):
            value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        if value.shape != variable.shape:
            raise UserError(f"{misfit}: {stored} has the shape {weights.tensors[stored].shape}.")
        value = np.array(value, np.float32, order="C")
        if not np.isfinite(value).all():
            raise UserError(f"{stored} in {source} is not finite. Use a checkpoint from before it diverged.")
        variable.set_value(jax.device_put(value))
        used.add(stored)
    # Heads may be left over. More layers inside the backbone would mean silently wrong features.
    parts = {name.partition(".")[0] for name in used}
    for name in weights.tensors:
        if name not in used and name.partition(".")[0] in parts and not UNUSED.search(name):
            raise UserError(f"{misfit}: it also has {name}.")
    return backbone


def named_tensors(backbone: Backbone) -> Tensors:
    return {name: np.ascontiguousarray(v.get_value(), np.float32) for name, v in _variables(backbone)}


def fingerprint(backbone: Backbone) -> str:
    """Identifies the feature space: weights, architecture, pooling and pixel statistics.

    Input size, crop rule, dropout and the dtype of the computation do not enter.
    """
    config, tensors = backbone.config, named_tensors(backbone)
    shapes = {name: value.shape for name, value in tensors.items()}
    statistics = [float(value) for value in (*config.mean, *config.std)]
    design = [config.name, config.pooling, statistics, getattr(backbone, "heads", None), shapes]
    digest = hashlib.sha256(json.dumps(design, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    return digest.hexdigest()[:16]


def _variables(backbone: Backbone) -> Iterator[tuple[str, nnx.Variable]]:
    for path, node in nnx.iter_graph(backbone):
        if isinstance(node, nnx.Variable):
            yield ".".join(map(str, path)), node
