"""Chooses the contents of `format2.tar.xz`, which release 904ef4e writes.

The runs' contact sheets are left out. They are plain PNG files, and would add over 100 KiB.
"""

from pathlib import Path
from unittest import mock

import numpy as np
import probes
import recipes
import synthetic
from probes import command

import fsljax
from fsljax.core import resources, storage

TUNE = "tune:steps=3:size=12:batch=8:learning_rate=0.02"
CLASSIFIERS = {
    "proto": "--method proto --threshold 0.6",
    "soc": "--method crops:3+soc --threshold 0.6",
    "tcpr": "--method tcpr --base data",
    "adapt": "--threshold auto",
    "zooms": "--method zooms+adapt --threshold 0.6",
    "tune": f"--method {TUNE}",
}
# `adapt` reads the blocks before the last, so the transformer needs several.
WEIGHTS = {"dinov2": {"widths": (8,) * 3, "pooling": "token", "heads": 2, "patch": 4, "grid": 3}}
TRANSFORMER = "weights/dinov2.safetensors"
TRANSFORMER_CLASSIFIERS = {
    "dinov2-adapt": "--threshold 0.6",
    "dinov2-zooms": "--method zooms+adapt --threshold auto:10%",
    "dinov2-tune": f"--method {TUNE}",
}
# A stage is stopped after this many cached files of this kind. Evaluation first caches the bank's features,
# which no resumed run reads, because `bank.npz` is written right after them.
SHARDS = {"cos": (1, "COS class"), "eval": (2, "feature shard")}


def cpu(bfloat16):
    """Decides whether the release finds a CPU with bfloat16 instructions, which it would then use."""
    return mock.patch.object(resources, "multiplies_bfloat16", lambda: bfloat16)


def stop_after_shard(stage, arguments):
    """Runs a command until this stage has written a file to the run's cache that a resumed run will read."""
    (count, kind), written = SHARDS[stage], []

    def wanted(path, its_kind, header):
        written.append(its_kind)
        return written.count(kind) == count

    recipes.stop_after(storage, "write_arrays", wanted, arguments)


def newest_shard(run):
    return max(Path(run, "cache").iterdir(), key=lambda file: file.stat().st_mtime_ns).name


def make_readouts():
    """Writes and evaluates a feature file that also holds the earlier layers which `adapt` reads."""
    command(f"features data --backbone {TRANSFORMER} --views zooms+adapt --output features/readouts.npz")
    return recipes.evaluations({"readouts": "features/readouts.npz --method zooms+adapt"})


def make():
    """Writes the files into the current folder, and returns the release's numbers for them."""
    synthetic.make_images(np.random.default_rng(0))
    synthetic.make_long_images()
    in_training = recipes.stop_in_training
    stops = {"pretrain": in_training, "cos": stop_after_shard, "train": in_training, "eval": stop_after_shard}
    with cpu(bfloat16=False):
        expected = {
            "run": recipes.make_runs(stops),
            "shards": {run: newest_shard(run) for run in ("stopped-in-cos", "stopped-in-eval")},
            "weights": recipes.make_weights(WEIGHTS),
            "evaluations": recipes.make_features() | make_readouts(),
            "classifiers": recipes.make_classifiers("finished", CLASSIFIERS)
            | recipes.make_classifiers(TRANSFORMER, TRANSFORMER_CLASSIFIERS),
            "edits": {
                name: probes.reviewed_and_edited(fsljax.Classifier.load(f"classifiers/{name}.npz"))
                for name in ("proto", "dinov2-zooms")
            },
        }
    with cpu(bfloat16=True):
        expected["classifiers"] |= recipes.make_classifiers(TRANSFORMER, {"dinov2-bfloat16": ""})
    for sheet in [*Path().rglob("crops.png"), *Path().rglob("results-soc.png")]:
        sheet.unlink()
    return expected
