"""Loads backbones from Hugging Face models, published PyTorch checkpoints and exports, and saves exports."""

import os

from fsljax.core import storage
from fsljax.core.errors import UserError, check_choice
from fsljax.models import Backbone
from fsljax.weights import export, hub, hub_models, published
from fsljax.weights.export import save_weights
from fsljax.weights.tensors import assemble, fingerprint, same_fingerprint

__all__ = ["fingerprint", "load_weights", "same_fingerprint", "save_weights"]


def load_weights(
    source: str | os.PathLike[str],
    *,
    image_size: int | None = None,
    dataset: str = "mini",
    publisher: str | None = None,
    revision: str | None = None,
) -> Backbone:
    """Loads a trained backbone, together with the preprocessing that it was trained with.

    `source` is a Hugging Face name, a folder with such a model's files, a file from `save_weights`, or a
    published few-shot checkpoint. A published checkpoint does not record its training data, so `dataset`
    names that. `publisher` names the code base that wrote the checkpoint, where two use the same layout.
    `revision` is the commit of a Hugging Face model.
    """
    check_choice("dataset", dataset, published.DATASETS)
    name = os.fspath(source)
    path = storage.locate(hub.download(name, revision) if revision or hub.is_name(source) else source)
    if not name or not storage.exists(path):
        raise UserError(
            f"There is no file or folder {name!r}. Give the path of a weights file or a model's "
            "folder, or a Hugging Face name such as facebook/dinov2-small."
        )
    if storage.is_dir(path):
        weights = hub_models.read_folder(path, name)
    elif path.suffix.lower() != export.SUFFIX:
        weights = published.read_checkpoint(storage.local_copy(path), dataset, publisher)
    elif header := export.read_header(path):
        weights = export.read_export(path, header)
    elif storage.exists(path.parent / hub_models.CONFIG):
        weights = hub_models.read_folder(path.parent, name, path.name)
    else:
        raise UserError(f"{name} is not an fsljax export. Put the model's {hub_models.CONFIG} beside it.")
    return assemble(weights, name).adjust(image_size)
