"""Recognises the names of models on the Hugging Face Hub, and downloads those models."""

import contextlib
import logging
import os
import re
from pathlib import Path

from fsljax.core.errors import UserError
from fsljax.weights.hub_models import CONFIG, PREPROCESSOR, TENSORS, read_settings

TIMEOUT = 10  # Seconds to wait for the Hub's first answer.

# The commits whose outputs were compared with PyTorch's. They are pinned because a main branch can change.
REVISIONS = {
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}

_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth", ".safetensors", ".tar")


def is_name(source: str | os.PathLike[str]) -> bool:
    """Returns whether `source` names a Hugging Face model and not a local path.

    The names in `REVISIONS` always do. Any other OWNER/MODEL does unless it exists locally, ends like a
    weights file, or starts with `runs/`.
    """
    if source in REVISIONS:
        return True
    source = os.fspath(source)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) or source.lower().endswith(_SUFFIXES):
        return False
    return not source.startswith("runs/") and not os.path.lexists(source)  # Runs go there by default.


def download(name: str, revision: str | None = None) -> Path:
    """Downloads a model, and returns its folder in the cache, which is named after the commit.

    A model that is already cached needs no network.
    """
    import huggingface_hub as hf
    from huggingface_hub import errors

    revision = revision or REVISIONS.get(name)
    config, preprocessor, tensors = (
        hf.try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, PREPROCESSOR, TENSORS)
    )
    # A timm model, which has no "model_type", keeps its preprocessing in its config. For other models,
    # `preprocessor` is also not None if the cache has recorded that the file does not exist.
    cached = isinstance(config, str) and isinstance(tensors, str)
    if cached and (preprocessor is not None or "model_type" not in read_settings(str(config), name)):
        return Path(str(tensors)).parent
    try:
        # This request has no retries, so it fails fast offline, where `hf_hub_download` would keep trying.
        hf.get_hf_file_metadata(hf.hf_hub_url(name, CONFIG, revision=revision), timeout=TIMEOUT)
        file = Path(hf.hf_hub_download(name, CONFIG, revision=revision))
        settings, commit = read_settings(file, name), file.parent.name
        logging.getLogger(__name__).info("Downloading %s from Hugging Face.", name)
        if "model_type" in settings:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                hf.hf_hub_download(name, PREPROCESSOR, revision=commit)
        return Path(hf.hf_hub_download(name, TENSORS, revision=commit)).parent
    except UserError:
        raise
    except Exception as error:  # The client's HTTP library, and so its errors, differ between versions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        option = f" --revision {revision}" if revision else ""
        if status in (401, 403, 404) and not revision:
            raise UserError(
                f"There is no file or folder {name!r}, and Hugging Face offers no such model with "
                f"{CONFIG} and {TENSORS} (HTTP {status}). Check the spelling."
            ) from error
        raise UserError(
            f"{name} could not be downloaded from Hugging Face ({type(error).__name__}). If you meant a file "
            f"or a folder, check its path. With no network, run `hf download {name} --local-dir DIR{option}` "
            "on another machine, copy DIR here and give ./DIR as the backbone."
        ) from error
