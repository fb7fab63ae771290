"""Reads the checkpoints of published few-shot code, with the preprocessing that each was trained with."""

import logging
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from fsljax.core.errors import UserError, check_choice
from fsljax.models import BackboneConfig
from fsljax.weights import names
from fsljax.weights.layouts import FAMILIES, find_prefix, without_prefix
from fsljax.weights.tensors import WAY_OUT, Tensors, Weights

DATASETS = ("mini", "tiered", "cifar")


def _statistics(mean: Sequence[float], std: Sequence[float], scale: float = 1) -> dict[str, Any]:
    return {"mean": tuple(x / scale for x in mean), "std": tuple(x / scale for x in std)}


def _view(resized: int, size: int) -> dict[str, Any]:
    """Returns the config fields for resizing to `resized` pixels and taking a centre crop of `size`."""
    return {"image_size": size, "crop_fraction": size / resized}


MINI = _statistics((0.4712, 0.4499, 0.4031), (0.2726, 0.2634, 0.2794))
TIERED = _statistics((0.4783, 0.4564, 0.4101), (0.2634, 0.2577, 0.2709))
CIFAR = _statistics((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)) | _view(32, 32)
INV_EQU = _statistics(
    (120.39586422, 115.59361427, 104.54012653), (70.68188272, 68.27635443, 72.54505529), 255
)
DEEP_EMD = _statistics((125.3, 123.0, 113.9), (63.0, 62.1, 66.7), 255)
DEEP_EMD_CIFAR = _statistics((0.5071, 0.4866, 0.4409), (0.2009, 0.1984, 0.2023))
FEAT = INV_EQU | {"squash": False}
LIGHTNING = {"mini": MINI, "tiered": TIERED, "cifar": CIFAR}


class CheckpointLayout(NamedTuple):
    """Describes how one publisher's checkpoints store one architecture."""

    publisher: str
    entry: str  # The top-level key that holds the tensors.
    name: str  # The architecture's name in fsljax.
    rules: Sequence[names.RenameRule]
    widths: Sequence[str]  # For each stage, a tensor whose length is its width.
    # Overrides the defaults of `BackboneConfig`, which are ImageNet's statistics and a crop of 84 px from 92.
    settings: dict[str, Any]
    by_dataset: dict[str, dict[str, Any]]  # Further overrides for each training data set.
    sign: str = ""  # A module that only this publisher's files have, though not all of them.


_FLAT = [f"layer{i}.conv3.weight" for i in (1, 2, 3, 4)]
_NESTED = [f"layer{i}.0.conv3.weight" for i in (1, 2, 3, 4)]
_WRN = [f"block{i}.layer.0.conv2.weight" for i in (1, 2, 3)]
_RESNET18 = [f"trunk.{i}.C2.weight" for i in (4, 6, 8, 10)]
_CONV4 = [f"trunk.{i}.C.weight" for i in (0, 1, 2, 3)]

_MAML = (
    "has BatchNorm statistics that were never trained, as MAML's are. Such a network normalises by each "
    "batch, so it has no fixed features. Use another model."
)

LAYOUTS = [
    CheckpointLayout(
        "LightningFSL", "state_dict", "resnet12", names.RESNET12, _FLAT, {"pooling": "unit"}, LIGHTNING
    ),
    CheckpointLayout(
        "LightningFSL", "state_dict", "wrn28_10", names.WRN, _WRN, {"pooling": "unit"}, LIGHTNING
    ),
    CheckpointLayout("S2M2", "state", "wrn28_10", names.WRN, _WRN, _view(92, 80), {"cifar": _view(36, 32)}),
    CheckpointLayout("S2M2", "state", "resnet18", names.TRUNK_RESNET18, _RESNET18, _view(257, 224), {}),
    CheckpointLayout("CloserLook", "state", "resnet18", names.TRUNK_RESNET18, _RESNET18, _view(257, 224), {}),
    CheckpointLayout(
        "CloserLook", "state", "conv4", names.TRUNK_CONV4, _CONV4, _view(96, 84) | {"pooling": "flatten"}, {}
    ),
    CheckpointLayout(
        "Inv-Equ",
        "model",
        "resnet12",
        names.RESNET12_NESTED,
        _NESTED,
        INV_EQU | _view(84, 84),
        {"cifar": CIFAR},
    ),
    CheckpointLayout(
        "DeepEMD", "params", "resnet12", names.RESNET12_NESTED, _NESTED, DEEP_EMD, {"cifar": DEEP_EMD_CIFAR}
    ),
    CheckpointLayout(
        "FEAT",
        "params",
        "resnet12",
        names.RESNET12_NESTED,
        _NESTED,
        FEAT,
        {"tiered": _view(84, 84)},
        "slf_attn",
    ),
]


def read_checkpoint(
    path: epath.Path, entries: dict[str, Tensors], dataset: str, publisher: str | None = None
) -> Weights:
    """Reads the `entries` of a checkpoint, whose tensors' names show its publisher and architecture.

    `dataset` is the training data, which selects the preprocessing. `publisher` is needed only if the file
    fits several layouts that preprocess differently.
    """
    layouts = LAYOUTS
    if publisher:
        check_choice("publisher", publisher.lower(), {layout.publisher.lower(): 0 for layout in LAYOUTS})
        layouts = [layout for layout in LAYOUTS if layout.publisher.lower() == publisher.lower()]
    modules = {part for state in entries.values() for name in state for part in name.split(".")}
    if "relation_module" in modules:
        raise UserError(
            f"{path} is a RelationNet, whose backbone pads and pools unlike ours. Use another model."
        )
    fitting = [layout for layout in layouts if _tensors(entries, layout)]
    if not fitting:
        first = (f"its first tensor is {name}" for state in entries.values() for name in state)
        publishers = ", ".join(dict.fromkeys(layout.publisher for layout in layouts))
        families = "" if publisher else f"the state dict of {FAMILIES}, and "
        raise UserError(
            f"{path} has no backbone in a known layout ({next(first, 'no state dict')}). fsljax reads "
            f"{families}the checkpoints of {publishers}. {WAY_OUT}"
        )
    layout, *others = [layout for layout in fitting if layout.sign in modules] or fitting
    if any(other.settings != layout.settings for other in others):
        raise UserError(
            f"{path} could be from {' or '.join(each.publisher for each in fitting)}, which treat pixels "
            f"differently. Say which: fsljax import {shlex.quote(str(path))} --workdir RUN --publisher NAME"
        )
    logging.getLogger(__name__).info(
        "Reading %s as %s's %s, trained on %s.", path, layout.publisher, layout.name, dataset
    )
    tensors = _tensors(entries, layout)
    widths = tuple(len(tensors[name]) for name in layout.widths)
    config = BackboneConfig(layout.name, widths, **layout.settings | layout.by_dataset.get(dataset, {}))
    return Weights(config, tensors, layout.rules, flaw=_MAML if _is_maml(tensors) else "")


def _tensors(entries: dict[str, Tensors], layout: CheckpointLayout) -> Tensors:
    """Returns the backbone's tensors without their prefix, or an empty dict if `layout` does not fit."""
    state = entries.get(layout.entry, {})
    tensors = without_prefix(state, find_prefix(state, layout.widths[:1]) or "")
    return tensors if all(name in tensors for name in layout.widths) else {}


def _is_maml(tensors: Tensors) -> bool:
    """Returns whether the tensors are from CloserLook's MAML.

    That network always normalises by the batch's statistics, so its running means stay zero.
    """
    means = [x for name, x in tensors.items() if name.startswith("trunk.") and name.endswith("running_mean")]
    return bool(means) and not any(x.any() for x in means)
