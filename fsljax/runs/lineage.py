"""Which classes a backbone has been trained on, over all the runs that led to it."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath
from flax import nnx

from fsljax.runs import lock
from fsljax.core import settings
from fsljax.core import sharding
from fsljax.core import storage
from fsljax import weights
from fsljax.weights.checkpoint import Checkpoints, Progress, backbone_only
from fsljax.config import Config
from fsljax.core.errors import UserError
from fsljax.features import Features, load_features
from fsljax.models import Backbone, build_backbone
from fsljax.weights.export import read_training_splits

from fsljax.runs.folder import Run


def training_splits(source: epath.PathLike) -> dict[str, Any]:
    """What the weights that `load_backbone` would read were trained on, where that is recorded."""
    path = storage.locate(source)
    runs = [Run(path), Run(path.parent)] if path.name in ("pretrain", "train") else [Run(path)]
    return next((lineage(run.data()) for run in runs if run.exists()), None) or read_training_splits(source)


def lineage(record: dict[str, Any]) -> dict[str, Any]:
    """A run's splits and, as `earlier`, every class that its first weights had been trained on."""
    inherited = record.get("inherited", {})
    if not record["splits"]:
        return inherited
    trained = [inherited[name] for name in ("train", "earlier") if name in inherited]
    earlier = {key: [item for split in trained for item in split[key]] for key in ("classes", "marks")}
    return record["splits"] | {"earlier": earlier}


