"""Manages a run's folder, its lock and its training history, and finds a backbone by name."""

from fsljax.runs.backbones import first_backbone, import_weights, load_backbone, origin
from fsljax.runs.folder import Run, differences
from fsljax.runs.lineage import lineage, training_splits

__all__ = [
    "Run",
    "differences",
    "first_backbone",
    "import_weights",
    "lineage",
    "load_backbone",
    "origin",
    "training_splits",
]
