"""The linear Baseline (Chen et al. 2019): a linear layer over all base classes."""

from dataclasses import dataclass

from fsljax.config import ObjectiveConfig
from fsljax.core.registry import register
from fsljax.models.layers import Linear
from fsljax.training.objective import Objective, Setup
from fsljax.training.objectives.cosine import Classification


@register("linear")
@dataclass
class LinearBaseline(ObjectiveConfig):
    def build(self, setup: Setup) -> Objective:
        return Classification(setup, Linear(setup.backbone.dim, setup.classes, rngs=setup.rngs))
