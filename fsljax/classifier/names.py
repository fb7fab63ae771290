"""Gives a classifier the text features of its classes' names."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from fsljax.classifier import inputs
from fsljax.classifier.descriptions import Descriptions, prompt, read_descriptions, spelt_like
from fsljax.classifier.quality import Opened, takes_more_evidence
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.features.method import Method
from fsljax.weights.text_models import find_tokenizer, has_text_encoder, load_text_model

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class ClassNames:
    """The classes that the user has named or described, and the features of all texts embedded so far.

    The text encoder is loaded only when a class has a new text, and is not kept.
    """

    source: str | None  # The model that has the text encoder. None for a backbone in memory.
    # These classes exist even if they have no photo. An empty description leaves a class its name.
    descriptions: dict[str, str]
    # By text. Each is as long as the model's logit scale, so its product with a unit feature is a logit.
    features: dict[str, Float[np.ndarray, " dim"]] = dataclasses.field(default_factory=dict)

    def without_photos(self, photographed: Sequence[str]) -> list[str]:
        """Returns the named classes that are not among these, in alphabetical order."""
        return sorted(set(spelt_like(self.descriptions, photographed)) - set(photographed))

    def all_classes(self, photographed: Sequence[str]) -> list[str]:
        return [*photographed, *self.without_photos(photographed)]

    def without(self, classes: Iterable[str]) -> Self:
        """Returns a copy that has forgotten these classes."""
        unwanted = set(spelt_like(classes, self.descriptions))
        kept = {name: text for name, text in self.descriptions.items() if name not in unwanted}
        return dataclasses.replace(self, descriptions=kept)

    def prompts(self, classes: Sequence[str]) -> list[str]:
        """Returns the text that stands for each class."""
        described = dict(zip(spelt_like(self.descriptions, classes), self.descriptions.values(), strict=True))
        return [prompt(name, described.get(name, "")) for name in classes]

    def embed(self, classes: Sequence[str]) -> Float[np.ndarray, "way dim"]:
        """Returns the feature of each class's text."""
        prompts = self.prompts(classes)
        if new := sorted(set(prompts) - self.features.keys()):
            if self.source is None or not has_text_encoder(self.source):
                raise UserError(
                    "A new class needs the text encoder. Give the backbone by its name, or its whole folder."
                )
            model = load_text_model(self.source)
            self.features.update(zip(new, model.logit_scale * model(new), strict=True))
        features = np.stack([self.features[text] for text in prompts])
        if new:
            _warn_of_equal_texts(classes, features)
        return features


def _warn_of_equal_texts(classes: Sequence[str], features: Float[np.ndarray, "way dim"]) -> None:
    """Warns of classes such as A+ and A-, whose texts differ only in what the tokenizer drops."""
    _, first, group = np.unique(features, axis=0, return_index=True, return_inverse=True)
    twins = [f"{classes[a]} and {classes[b]}" for b, a in enumerate(first[group.ravel()]) if a != b]
    if twins:
        logger.warning(
            "The text encoder reads these classes alike, so only photos can tell them apart: %s. To use "
            "their names, give --descriptions that differ in their words.",
            abbreviate(twins),
        )


def named_classes(classes: inputs.Labels, descriptions: Descriptions | None) -> dict[str, str]:
    """Returns the description of each class that the user has named, which is empty if there is none.

    `classes` may be one text with commas between the names, as `--classes` is.
    """
    if isinstance(classes, str):
        classes = [name.strip() for name in classes.strip(", ").split(",")]
    described = {} if descriptions is None else read_descriptions(descriptions)
    listed = spelt_like(inputs.class_names(classes), described)
    if not all(name.strip() for name in [*listed, *described]):
        raise UserError("A class's name is empty. Give names such as cat,dog,fox.")
    return dict.fromkeys(listed, "") | described


def open_names(opened: Opened, method: Method, named: dict[str, str]) -> ClassNames | None:
    """Returns the names for a new classifier, or None if its backbone or method cannot use any.

    It raises UserError in that case if the user has `named` some classes.
    """
    source, backbone = opened.main_source, opened.backbone
    if not takes_more_evidence(method):
        if named:
            raise UserError(f"Class names need the method adapt, not {method.text}. Leave out --method.")
        return None
    # Under another pooling, the images' features are not in the texts' space.
    pooling = getattr(backbone, "main", backbone).config.pooling
    if source is None or pooling != "token" or not has_text_encoder(source):
        if named:
            raise UserError(
                f"Class names need a backbone that reads text, and {source or 'one in memory'} does not. "
                "Leave out --backbone, or give the name or folder of a SigLIP or CLIP model."
            )
        return None
    try:
        find_tokenizer(source)
    except UserError as error:
        if named:
            raise
        logger.warning("The class names are not used. %s", error)
        return None
    return ClassNames(source, named)
