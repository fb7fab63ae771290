"""Chooses a classifier's backbones from its `quality`, opens them, and picks the learner that suits them."""

import dataclasses
import os
import re
from typing import Literal, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from fsljax.classifier.embedding import DEFAULT_BACKBONE, open_backbone
from fsljax.core import storage
from fsljax.core.errors import UserError, check_choice
from fsljax.features.method import Method
from fsljax.features.views import Focus
from fsljax.learners import Learner
from fsljax.learners.adapt import Adapt
from fsljax.learners.driver import padded
from fsljax.learners.joint import JointAdapt
from fsljax.models import Backbone
from fsljax.models.pair import BackbonePair
from fsljax.weights import hub

Quality = Literal["fast", "best"]

TEXT_BACKBONE = "google/siglip-base-patch16-224"
_BACKBONES = {"fast": DEFAULT_BACKBONE, "best": f"{TEXT_BACKBONE}+{DEFAULT_BACKBONE}"}


class Opened(NamedTuple):
    """A classifier's backbone, and where it came from. The sources are None for a backbone in memory."""

    backbone: Backbone
    source: str | None  # A Hugging Face name or an absolute path, or two of them joined by "+".
    main_source: str | None  # The first of the two.


def choose_backbone(
    backbone: Backbone | epath.PathLike | None, quality: str, must_read_text: bool
) -> Backbone | epath.PathLike:
    """Returns the user's backbone, or else the one that `quality` stands for."""
    check_choice("quality", quality, _BACKBONES)
    if backbone is None:
        return TEXT_BACKBONE if must_read_text and quality == "fast" else _BACKBONES[quality]
    if quality != "fast":
        raise UserError(
            f"--quality {quality} chooses its own backbones, {_BACKBONES[quality]}. Leave out either it or "
            "--backbone, which also takes two joined by +."
        )
    return backbone


def open_backbones(backbone: Backbone | epath.PathLike, image_size: int | None, reopening: bool) -> Opened:
    """Opens a backbone, or the pair that MAIN+COMPANION names. `load_weights` describes `reopening`."""
    if isinstance(backbone, Backbone):
        return Opened(open_backbone(backbone, image_size), source=None, main_source=None)
    given = _split_pair(os.fspath(backbone))
    opened = [open_backbone(source, image_size, reopening=reopening) for source in given]
    sources = [source if hub.is_name(source) else os.fspath(storage.locate(source)) for source in given]
    joined = BackbonePair(main=opened[0], companion=opened[1]) if len(opened) == 2 else opened[0]
    return Opened(joined, source="+".join(sources), main_source=sources[0])


def backbone_title(source: str | None, backbone: Backbone) -> str:
    """Returns a short name for a report, without the folders of a path."""
    return " + ".join(map(os.path.basename, _split_pair(source))) if source else backbone.config.name


def _split_pair(text: str) -> list[str]:
    """Splits a text at the "+" that has a backbone on each side. A path may have a "+" of its own."""

    def exists(source: str) -> bool:
        return bool(source) and (hub.is_name(source) or storage.exists(storage.locate(source)))

    if "+" in text and not exists(text):
        for plus in re.finditer(r"\+", text):
            if all(map(exists, halves := [text[: plus.start()], text[plus.end() :]])):
                return halves
    return [text]


def takes_more_evidence(method: Method) -> bool:
    """Returns whether the method can use class names and a second backbone."""
    return type(method.classifier) is Adapt


def check_pair(method: Method, backbone: Backbone) -> None:
    """Raises UserError if the backbone is a pair, and the method would ignore one of the two."""
    suits = takes_more_evidence(method) and isinstance(method.views, Focus)
    if isinstance(backbone, BackbonePair) and not suits:
        raise UserError(
            f"--quality best, like any pair of backbones, needs the method adapt or focus-zooms+adapt, not "
            f"{method.text}. Leave out --method, or give one --backbone."
        )


def joint_learner(method: Method, paired: bool, texts: Float[np.ndarray, "way dim"] | None) -> Learner:
    """Returns the method's learner, extended to a pair of backbones and to the classes' text features."""
    if not isinstance(method.classifier, Adapt) or (not paired and texts is None):
        return method.learner
    if texts is not None:  # The driver pads the classes likewise, so that similar tasks share a program.
        texts = np.pad(texts, ((0, padded(len(texts)) - len(texts)), (0, 0)))
    joint = JointAdapt(shrinkage=method.classifier.shrinkage, paired=paired, texts=texts)
    return dataclasses.replace(method, classifier=joint).learner
