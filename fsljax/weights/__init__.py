"""Loads backbones from Hugging Face models, PyTorch checkpoints and exports, and saves exports."""

import os

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError, check_choice
from fsljax.models import Backbone
from fsljax.weights import export, hub, hub_models, layouts, model_files, published
from fsljax.weights.export import save_weights
from fsljax.weights.tensors import Weights, assemble, fingerprint, match_fingerprint, same_fingerprint

__all__ = ["fingerprint", "load_weights", "match_fingerprint", "same_fingerprint", "save_weights"]


def load_weights(
    source: str | os.PathLike[str],
    *,
    image_size: int | None = None,
    dataset: str = "mini",
    publisher: str | None = None,
    revision: str | None = None,
    reopening: bool = False,
) -> Backbone:
    """Loads a trained backbone, together with the preprocessing that it was trained with.

    `source` is a Hugging Face name, a folder with such a model's files, a file from `save_weights`, a
    PyTorch state dict, or a published few-shot checkpoint. A published checkpoint does not record its
    training data, so `dataset` names that. `publisher` names the code base that wrote the checkpoint, where
    two use the same layout. `revision` is the commit of a Hugging Face model.

    `reopening` is for the backbone of a saved classifier or an existing run. A model whose preprocessing
    would be refused then gets the preprocessing that release 0.2 gave it.
    """
    check_choice("dataset", dataset, published.DATASETS)
    name = os.fspath(source)
    path = storage.locate(hub.download(name, revision) if revision or hub.is_name(source) else source)
    if not name or not storage.exists(path):
        raise UserError(
            f"There is no file or folder {name!r}. Give the path of a weights file or a model's "
            "folder, or a Hugging Face name such as facebook/dinov2-small."
        )
    return assemble(_read(path, name, dataset, publisher, reopening), name).adjust(image_size)


def _read(path: epath.Path, name: str, dataset: str, publisher: str | None, reopening: bool) -> Weights:
    """Reads a folder or a file in whichever of the known forms it has."""
    if storage.is_dir(path):
        return hub_models.read_model(model_files.find_weights(path, name), name, reopening=reopening)
    if path.suffix.lower() == export.SUFFIX and (header := export.read_header(path)):
        return export.read_export(path, header)
    if not publisher and hub_models.has_config(path):
        return hub_models.read_model(path, name, reopening=reopening)
    entries = model_files.read_entries(path)
    if not publisher and (weights := layouts.read_state_dict(entries, name)):
        return weights
    return published.read_checkpoint(path, entries, dataset, publisher)
