"""RFS (Tian et al. 2020): distils a network trained with `linear` into a student of the same architecture."""

from dataclasses import dataclass

from flax import nnx

from fsljax.config import ObjectiveConfig, TrainConfig
from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.core.settings import Positive, Share
from fsljax.data.batches import Batch
from fsljax.models.layers import Linear, TrainContext
from fsljax.training.objective import Metrics, Objective, Setup, classification, divergence
from fsljax.training.objectives.cosine import Classification
from fsljax.training.objectives.linear import LinearBaseline


@register("rfs")
@dataclass
class Rfs(ObjectiveConfig):
    share: Share = 0.5  # The weight of the distillation loss. The labels' cross-entropy gets the rest.
    temperature: Positive = 4.0
    fresh: bool = True  # Whether the student starts from random weights, or else from its teacher's.

    def check(self, stage: TrainConfig, earlier: ObjectiveConfig) -> None:
        if not isinstance(earlier, LinearBaseline):
            raise UserError("rfs needs a teacher: pretrain with the objective linear.")

    def build(self, setup: Setup) -> Objective:
        return Distillation(setup, self)


class Distillation(Objective):
    def __init__(self, setup: Setup, config: Rfs):
        super().__init__(setup)
        assert isinstance(setup.earlier, Classification)
        self.config = config
        self.frozen = nnx.Dict(backbone=setup.backbone, head=setup.earlier.head)
        self.backbone = setup.student(config.fresh)
        self.head = Linear(self.backbone.dim, setup.classes, rngs=setup.rngs)

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        pixels, share = self.views(batch, train)[:, 0], self.config.share
        logits = self.head(self.backbone(pixels, train))
        metrics = classification(logits, batch.labels)
        teacher_logits = self.frozen["head"](self.frozen["backbone"](pixels))
        distillation = divergence(logits, teacher_logits, self.config.temperature)
        loss = (1 - share) * metrics["loss"] + share * distillation
        return metrics | {"loss": loss, "distillation": distillation}
