"""Backbones to and from files: Hugging Face models, published PyTorch checkpoints and our own exports."""

import dataclasses
import os
import re
from pathlib import Path

from fsljax.core.errors import UserError, check_choice
from fsljax.models import Backbone
from fsljax.weights import hub, published
from fsljax.weights.export import read_export, read_safetensors, save_weights
from fsljax.weights.tensors import assemble, fingerprint

__all__ = ["fingerprint", "load_weights", "save_weights"]

SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors", ".tar")


def load_weights(
    source: str | os.PathLike[str], *, image_size: int | None = None, dataset: str = "mini"
) -> Backbone:
    """A trained backbone with its own preprocessing.

    `source` is a Hugging Face name, a folder with such a model's files, a file from `save_weights`, or a
    published few-shot checkpoint. Those do not record what they were trained on, so `dataset` says it.
    """
    check_choice("dataset", dataset, published.DATASETS)
    source = os.fspath(source)
    path = Path(os.path.expanduser(source))
    if not source or not os.path.exists(path):
        if not _is_hub_name(source):
            raise UserError(
                f"There is no file or folder {source!r}. Give the path of a weights file or a model's "
                "folder, or a Hugging Face name such as facebook/dinov2-small."
            )
        path = hub.download(source)

    if path.is_dir():
        weights = hub.read_folder(path, source)
    elif path.suffix.lower() != ".safetensors":
        weights = published.read_checkpoint(path, dataset)
    else:
        tensors, metadata = read_safetensors(path)
        if "fsljax" in metadata:
            weights = read_export(tensors, metadata, path)
        elif path.with_name(hub.CONFIG).exists():
            weights = hub.read_folder(path.parent, source, tensors)
        else:
            raise UserError(f"{source} is not an fsljax export. Put the model's {hub.CONFIG} beside it.")
    trained_size = weights.config.image_size
    if image_size is not None:
        weights.config = dataclasses.replace(weights.config, image_size=image_size)
    backbone = assemble(weights, source)
    backbone.trained_size = trained_size
    return backbone


def _is_hub_name(source: str) -> bool:
    """`runs/typo` has the form of one too, but is a mistyped path where a folder `runs` exists."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) or source.lower().endswith(SUFFIXES):
        return False
    owner = source.partition("/")[0]
    return owner in ("facebook", "timm") or not os.path.exists(owner)
