"""Gives a classifier the text features of its classes' names."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from fsljax.classifier.descriptions import prompt, spelt_like
from fsljax.core.errors import UserError
from fsljax.weights.text_models import load_text_model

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
            if self.source is None:
                raise UserError("A new class needs the text encoder. Give the backbone by its name or path.")
            model = load_text_model(self.source)
            self.features.update(zip(new, model.logit_scale * model(new), strict=True))
        return np.stack([self.features[text] for text in prompts])
