"""The cosine classifier over all base classes (COSOC, Eq. 5 and 6, with its code's learnt scale)."""

from dataclasses import dataclass

from fsljax.config import ObjectiveConfig
from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.data.batches import Batch
from fsljax.models.heads import CosineHead
from fsljax.models.layers import Linear, TrainContext
from fsljax.training.objective import Metrics, Objective, Setup, classification


@register("cosine")
@dataclass
class Cosine(ObjectiveConfig):
    scale: Positive = 10.0  # The initial scale of the logits.
    fixed: bool = False  # Keeps that scale, and learns no gains: the logits are scale · cosine.

    def build(self, setup: Setup) -> Objective:
        dim, learn = setup.backbone.dim, not self.fixed
        head = CosineHead(dim, setup.classes, self.scale, learn_scale=learn, gains=learn, rngs=setup.rngs)
        return Classification(setup, head)


class Classification(Objective):
    """Trains the backbone and a head with cross-entropy over all base classes."""

    def __init__(self, setup: Setup, head: CosineHead | Linear):
        super().__init__(setup)
        self.head = head

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        return classification(self.head(self.backbone(self.views(batch, train)[:, 0], train)), batch.labels)
