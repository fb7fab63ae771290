"""Baseline++ (Chen et al. 2019): a cosine classifier with a fixed scale, whose classes learn their gains."""

from dataclasses import dataclass
from typing import Annotated

from fsljax.config import ObjectiveConfig
from fsljax.core.registry import register
from fsljax.core.settings import Between, Weight
from fsljax.models.heads import CosineHead
from fsljax.training.objective import Objective, Setup
from fsljax.training.objectives.cosine import Classification


@register("baseline++")
@dataclass
class BaselinePlusPlus(ObjectiveConfig):
    # The authors' head has at least this many outputs, however few classes there are.
    min_outputs: Annotated[int, Between(0, 2**20)] = 200
    scale: Weight = 0.0  # 0 selects the authors' rule: a scale of 2 up to 200 outputs, and 10 beyond.

    def head(self, setup: Setup) -> CosineHead:
        outputs = max(setup.classes, self.min_outputs)
        scale = self.scale or (2 if outputs <= 200 else 10)
        return CosineHead(setup.backbone.dim, outputs, scale, learn_scale=False, rngs=setup.rngs)

    def build(self, setup: Setup) -> Objective:
        return Classification(setup, self.head(setup))
