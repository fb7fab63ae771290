"""A classifier's arguments, checked and put into the form that it works with."""

import os
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Bool, Float

from fsljax.classifier import inputs
from fsljax.classifier.photos import Photos
from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.data.images import read
from fsljax.data.sources.naming import some
from fsljax.data.survey import digest
from fsljax.evaluation.compare import bank_features
from fsljax.evaluation.datasets import Opener
from fsljax.evaluation.method import Method, parse_method, pool_views
from fsljax.evaluation.runner import check_bank, no_bank
from fsljax.features import Features
from fsljax.models import Backbone
from fsljax.weights import fingerprint


def inductive(text: str, has_bank: bool) -> Method:
    method = parse_method(text)
    if method.transform.part.transductive:
        raise UserError(
            f"The method {text} is transductive: an image's answer would depend on the other queries. "
            "Use tcpr-support, or tcpr with --base."
        )
    if method.transform.name == "auto":
        raise UserError(
            f"The method {text} tunes on validation classes, which a classifier does not have. "
            "Run it with `fsljax evaluate`, and give the method that it chooses."
        )
    if method.views.name == "box":
        raise UserError(f"The method {text} needs true boxes, which queries lack. Use center or crops.")
    if method.transform.part.needs_bank and not has_bank:
        raise no_bank(method)
    if has_bank and not method.transform.part.needs_bank:
        raise UserError(f"The method {text} uses no base classes. Leave out --base, or use tcpr.")
    return method


def view_size(method: Method, backbone: Backbone) -> None:
    if 0 < (size := method.views["size"]) < backbone.min_size:
        raise UserError(f"This backbone needs a size of {backbone.min_size} px, not {size}.")


def threshold(value: float | str | None) -> float | str | None:
    if (text := str(value).strip().lower()) in ("none", "off", "auto"):
        return "auto" if text == "auto" else None
    try:
        return float(settings.convert("threshold", text, settings.Share))
    except UserError:
        raise UserError(f"The threshold must be a number from 0 to 1, auto or off, not {value!r}.") from None


def bank(backbone: Backbone, base: epath.PathLike | None) -> Float[np.ndarray, "base dim"]:
    """From a feature file, a data set's train split, or all of an unsplit set."""
    if base is None:
        return np.zeros((0, backbone.dim), np.float32)
    source = Opener(backbone, None, {}).source(os.fspath(base), "train")
    origin = {"backbone": backbone.config.name, "weights": fingerprint(backbone)}
    ours = Features(np.zeros((1, 1, backbone.dim)), np.zeros(1), [], name="the support", origin=origin)
    check_bank(ours, source)
    return np.asarray(pool_views(bank_features(source).vectors))  # type: ignore[arg-type]


def chosen(known: Photos, classes: Any, photos: Any) -> Bool[np.ndarray, " photo"]:
    """The photos of these classes, and these photos: by name or, failing that, by content."""
    classes = [str(name) for name in np.atleast_1d(list(classes) if isinstance(classes, set) else classes)]
    if missing := [name for name in classes if name not in known.classes]:
        raise UserError(f"There is no class {missing[0]!r}. The classes are {some(known.classes)}.")
    found = np.isin(known.class_names, classes)
    names = np.array([os.path.normpath(name) for name in known.names])
    sources = inputs.Sources(list(inputs.each_image([photos] if inputs.is_path(photos) else photos)))
    for index, source in enumerate(sources.items):
        name = sources.name(index)
        same = names == os.path.normpath(name)
        if not same.any() and (not inputs.is_path(source) or storage.locate(source).is_file()):
            same = known.digests == np.uint64(digest(read(sources[index], name)))
        if not same.any():
            raise UserError(f"{name} is not a photo of this classifier. Its `photos` lists their names.")
        found |= same
    return found
