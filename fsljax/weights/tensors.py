"""Converts between a backbone and a dict of named tensors, with fsljax's names or PyTorch's."""

import dataclasses
import hashlib
import json
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.core.registry import code_fingerprint
from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.models.pair import BackbonePair
from fsljax.weights.names import RenameRule, torch_name

Tensors = dict[str, np.ndarray]

# PyTorch backbones store these tensors, but features do not depend on them. The second line matches the
# aliases in Conv-4, and the heads that timm and torchvision keep beside ConvNeXt's last norm.
UNUSED = re.compile(
    r"num_batches_tracked$|mask_token$|position_ids$"
    r"|^trunk\.\d\.trunk\.|^head\.fc\.|^classifier\.[1-9]"
)
# These are parts of networks that fsljax lacks. They lie beside the layers that it reads, and are no heads.
FOREIGN = re.compile(r"(attn_pool|pre_logits|rope|storage_tokens|heads\.pre_logits)\b")
WAY_OUT = (
    "For any other model, save its features as a feature file for `fsljax evaluate`, or add its "
    "architecture as a backbone plugin (docs/extending.md)."
)
# The fields that change the computation and no tensor. They count in a fingerprint only where they are set.
_SILENT_FIELDS = ("epsilon", "activation", "antialias")


@dataclasses.dataclass
class Weights:
    """The config and tensors that were read from a file, before `assemble` makes a backbone of them."""

    config: BackboneConfig
    tensors: Tensors
    # Maps fsljax's names to PyTorch's. It is None if the tensors have fsljax's names and axes.
    rules: Sequence[RenameRule] | None = None
    trained_size: int = 0  # The input size in training. 0 means `config.image_size`.
    flaw: str = ""  # A reason to refuse these weights, even if their names and shapes fit.
    note: str = ""  # A warning of what was assumed, to give if the weights are accepted.
    earlier_config: BackboneConfig | None = None  # See `match_fingerprint`.


def assemble(weights: Weights, source: str) -> Backbone:
    """Builds a backbone from `weights`, checking that every tensor is present, finite and of the right shape.

    The backbone starts out abstract, so no initialiser is compiled or run. `source` names the file in
    messages.
    """
    config, rules = weights.config, weights.rules
    try:
        backbone = build_backbone(config, abstract=True)
    except UserError as error:
        raise UserError(f"Cannot use {source}: {error}") from error
    backbone.trained_size = weights.trained_size or config.image_size

    def misfit(reason: str) -> UserError:
        return UserError(f"{source} does not hold the {config.name} that it seems to: {reason}. {WAY_OUT}")

    used = fill(backbone, weights.tensors, rules, source=source, misfit=misfit)
    # Unused heads are harmless, but an unused layer inside the backbone would mean silently wrong features.
    parts = {name.partition(".")[0] for name in used}
    for name in weights.tensors:
        inside = name.partition(".")[0] in parts or FOREIGN.match(name)
        if inside and name not in used and not UNUSED.search(name):
            raise misfit(f"it also has {name}")
    if weights.flaw:
        raise UserError(f"{source} {weights.flaw}")
    if weights.note:
        logging.getLogger(__name__).warning("%s %s", source, weights.note)
    if weights.earlier_config not in (None, config):
        backbone.earlier_config = weights.earlier_config
    return backbone


def fill(
    module: nnx.Module,
    tensors: Tensors,
    rules: Sequence[RenameRule] | None,
    *,
    source: str,
    misfit: Callable[[str], UserError],
) -> set[str]:
    """Gives each variable of an abstract module its tensor, and returns the names of the tensors it used.

    `misfit` makes the error for a tensor that is missing or has the wrong shape.
    """
    used = set()

    def read(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        name = _name(path)
        stored = name if rules is None else torch_name(name, rules)
        if stored not in tensors:
            raise misfit(f"it lacks {stored}")
        value = tensors[stored]
        if rules is not None and name.endswith("kernel"):
            value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        # The libraries differ in axes of size 1, as between a linear layer and a 1×1 convolution.
        if value.squeeze().shape != tuple(side for side in wanted.shape if side != 1):
            raise misfit(f"{stored} has the shape {tensors[stored].shape}")
        value = np.array(value, np.float32, order="C")
        if not np.isfinite(value).all():
            raise UserError(f"{stored} in {source} is not finite. Use a checkpoint from before it diverged.")
        used.add(stored)
        return jax.device_put(value.reshape(wanted.shape).astype(wanted.dtype, copy=False))

    nnx.update(module, jax.tree.map_with_path(read, nnx.state(module)))
    return used


def named_tensors(backbone: Backbone) -> Tensors:
    """Returns a backbone's variables as float32 arrays by dotted name. A scalar gets the shape (1,)."""
    leaves = jax.tree.leaves_with_path(nnx.state(backbone))
    return {_name(path): np.ascontiguousarray(value, np.float32) for path, value in leaves}


def fingerprint(backbone: Backbone) -> str:
    """Returns a hash that identifies a backbone's feature space.

    It covers the weights, architecture, pooling and pixel statistics, and the code of a user's backbone. It
    does not cover the input size, the crop rule, dropout or the dtype of the computation.
    """
    if isinstance(backbone, BackbonePair):
        return f"{fingerprint(backbone.main)} {fingerprint(backbone.companion)}"
    config, tensors = backbone.config, named_tensors(backbone)
    shapes = {name: value.shape for name, value in tensors.items()}
    statistics = [float(value) for value in (*config.mean, *config.std)]
    design = [config.name, config.pooling, statistics, getattr(backbone, "heads", None), shapes]
    if changed := [name for name in _SILENT_FIELDS if getattr(config, name) != getattr(BackboneConfig, name)]:
        design.append({name: getattr(config, name) for name in changed})
    digest = hashlib.sha256(json.dumps(design, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    code = code_fingerprint(backbone)
    return digest.hexdigest()[:16] + (f"+{code}" if code else "")


def same_fingerprint(stored: str, current: str) -> bool:
    """Returns whether a stored fingerprint matches the current one.

    Format 1 did not record the code of a user's backbone, so a stored fingerprint without that part also
    matches.
    """
    return stored == current or stored == str(current).partition("+")[0]


def match_fingerprint(backbone: Backbone, stored: str) -> bool:
    """Returns whether `backbone` computes the features that have this fingerprint, or can be made to.

    Release 0.2 ignored a model's classification head and some of its preprocessing. If the stored features
    were computed in that way, the backbone is changed in place to compute them so again.
    """
    if same_fingerprint(stored, fingerprint(backbone)):
        return True
    if backbone.earlier_config is None:
        return False
    earlier = nnx.clone(backbone)
    size, rounding = backbone.config.image_size, backbone.config.crop_rounding
    earlier.config = dataclasses.replace(backbone.earlier_config, image_size=size, crop_rounding=rounding)
    if matches := same_fingerprint(stored, fingerprint(earlier)):
        backbone.config = earlier.config
    return matches


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(tuple(key for key in path if hasattr(key, "key")), simple=True, separator=".")
