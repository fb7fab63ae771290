"""Recognises the names of models on the Hugging Face Hub, and downloads those models."""

import errno
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsljax.core.errors import UserError
from fsljax.weights.hub_models import read_config
from fsljax.weights.model_files import CONFIG, PREPROCESSOR, PROCESSOR, WEIGHTS, shard_names
from fsljax.weights.tensors import WAY_OUT

logger = logging.getLogger(__name__)

TIMEOUT = 10  # Seconds to wait for the Hub's first answer.
WAITS = (1, 4, 15, 40)  # Seconds to wait before each new try, while the Hub is busy.
_LONGEST_WAIT = 120  # The Hub may ask for a longer wait, and gets at most this many seconds.
_BUSY = (429, 500, 502, 503, 504)
_DISK_ERRORS = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.EROFS)

# The commits whose outputs were compared with PyTorch's. They are pinned because a main branch can change.
REVISIONS = {
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet34.a1_in1k": "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k": "7e2c55630205e1266030f18370f4c6ed1a514b52",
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

    A model that is already cached needs no network. If the Hub is busy, this waits and asks again.
    """
    revision = revision or REVISIONS.get(name)
    if folder := _cached(name, revision):
        return folder
    return _patiently(lambda: _fetch(name, revision), name, revision)


def download_file(name: str, file: str, commit: str) -> None:
    """Adds one more file to the folder that `download` returned, unless it is there already."""
    import huggingface_hub as hf

    if not isinstance(hf.try_to_load_from_cache(name, file, revision=commit), str):
        _patiently(lambda: _fetch_first(name, file, commit), name, commit, file)


def _patiently(fetch: Callable[[], Path], name: str, revision: str | None, file: str = "") -> Path:
    """Calls `fetch` again while the Hub is busy, and explains any other failure."""
    waits = list(WAITS)
    while True:
        try:
            return fetch()
        except (UserError, MemoryError):
            raise
        except Exception as error:  # The client's HTTP library, and so its errors, differ between versions.
            if _status(error) not in _BUSY or not waits:
                raise UserError(_explain(error, name, revision, file)) from error
            asked = _response(error).headers.get("Retry-After", "")
            seconds = max(waits.pop(0), min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0)
            logger.info("Hugging Face is busy (HTTP %d). Asking again in %g s.", _status(error), seconds)
            time.sleep(seconds)


def _cached(name: str, revision: str | None) -> Path | None:
    """Returns the model's folder if the cache holds all of its files."""
    import huggingface_hub as hf

    # An answer is a path, or None if the cache knows nothing, or else a record that there is no such file.
    config, *processors = (
        hf.try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, PREPROCESSOR, PROCESSOR)
    )
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    weights = next((folder / file for file in WEIGHTS if (folder / file).exists()), None)
    if weights is None or not all((folder / shard).exists() for shard in shard_names(weights)):
        return None
    preprocessing_known = None not in processors or any(isinstance(file, str) for file in processors)
    # A timm model keeps its preprocessing in its config.
    return folder if preprocessing_known or "architecture" in read_config(config, name)[0] else None


def _fetch_first(name: str, file: str, revision: str | None) -> Path:
    """Downloads a file, after checking that the Hub can be reached."""
    import huggingface_hub as hf
    from huggingface_hub import utils

    # This request has no retries, so it fails fast offline, where `hf_hub_download` would keep trying.
    url = hf.hf_hub_url(name, file, revision=revision)
    answer = utils.get_session().head(url, headers=utils.build_hf_headers(), timeout=TIMEOUT)
    if answer.status_code >= 400:
        utils.hf_raise_for_status(answer)
    return Path(hf.hf_hub_download(name, file, revision=revision))


def _fetch(name: str, revision: str | None) -> Path:
    """Downloads the config, checks it, and then downloads the preprocessing and the weights."""
    import huggingface_hub as hf

    config = _fetch_first(name, CONFIG, revision)
    (settings, _), commit = read_config(config, name), config.parent.name
    logger.info("Downloading %s from Hugging Face.", name)

    def fetch_if_there(file: str) -> str | None:
        try:
            return hf.hf_hub_download(name, file, revision=commit)
        except Exception as error:
            if _status(error) != 404:
                raise
            return None

    if "architecture" not in settings:
        fetch_if_there(PROCESSOR)
        fetch_if_there(PREPROCESSOR)
    for file in WEIGHTS:
        if weights := fetch_if_there(file):
            for shard in shard_names(weights):
                hf.hf_hub_download(name, shard, revision=commit)
            return config.parent
    raise UserError(
        f"{name} on Hugging Face has no {WEIGHTS[0]} or {WEIGHTS[2]}, whole or in shards. If its weights "
        f"have another name, run `hf download {name} --local-dir DIR` and give the path of that file."
    )


def _response(error: BaseException) -> Any:
    """Returns the HTTP response behind an error, or None. The client wraps some errors in its own."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response for response in responses if response is not None), None)


def _status(error: BaseException) -> int | None:
    return getattr(_response(error), "status_code", None)


def _explain(error: Exception, name: str, revision: str | None, file: str = "") -> str:
    """Returns the message for a failed download."""
    from huggingface_hub import constants

    status = _status(error)
    code = _response(error).headers.get("X-Error-Code") if status else None
    log_in = "run `hf auth login` or set HF_TOKEN"
    option = f" --revision {revision}" if revision else ""
    by_hand = (
        f"run `hf download {name} --local-dir DIR{option}` on another machine, copy DIR here and give "
        "./DIR as the backbone"
    )
    if code == "GatedRepo":
        return f"{name} is gated (HTTP {status}). Accept its terms on its Hugging Face page, then {log_in}."
    if code == "RevisionNotFound":
        return f"{name} on Hugging Face has no revision {revision or 'main'}. Give a folder with its files."
    if code == "EntryNotFound" and file:
        return f"{name} on Hugging Face has no {file}. Choose another model."
    if code == "EntryNotFound":
        return f"{name} on Hugging Face lacks its {CONFIG} or a shard of its weights. {WAY_OUT}"
    if status in (401, 404) and not revision:
        return (
            f"There is no file or folder {name!r}, and Hugging Face offers no such model (HTTP {status}). "
            f"Check the spelling. If the model is private, {log_in}."
        )
    if status in _BUSY:
        return f"Hugging Face was too busy to send {name} (HTTP {status}). Try again later, or {by_hand}."
    if status:
        return (
            f"Hugging Face, or a proxy, refused to send {name} (HTTP {status}). If you meant a file or a "
            f"folder, check its path. If you need access, {log_in}. Otherwise {by_hand}."
        )
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return (
            f"Cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}. Set HF_HUB_CACHE to a "
            "writable folder that has room."
        )
    cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(error).__name__
    return (
        f"{name} could not be downloaded from Hugging Face ({cause}). If you meant a file or a folder, check "
        f"its path. With no network, {by_hand}."
    )
