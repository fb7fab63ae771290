"""Prototypical Networks (Snell et al. 2017), with the scaled cosine that COSOC's authors train them with."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from fsljax.config import ObjectiveConfig, TrainConfig
from fsljax.core.errors import UserError
from fsljax.core.settings import Count, Positive, Several
from fsljax.data.batches import Batch
from fsljax.methods.prototypes import prototype_scores
from fsljax.models.layers import Train
from fsljax.training.objective import Metrics, Objective, Setup, classification


@dataclass
class ProtoNet(ObjectiveConfig, name="protonet"):
    way: Several = 5
    shot: Count = 5
    queries: Count = 15
    scale: Positive = 10.0  # At the start.

    def episode(self) -> tuple[int, int]:
        return self.way, self.shot + self.queries

    def check(self, stage: TrainConfig, earlier: ObjectiveConfig) -> None:
        if stage.batch_size % (size := self.way * (self.shot + self.queries)):
            raise UserError(f"batch_size ({stage.batch_size}) must hold whole episodes of {size} images.")

    def build(self, setup: Setup) -> Objective:
        return Episodic(setup, self)


class Episodic(Objective):
    def __init__(self, setup: Setup, config: ProtoNet):
        super().__init__(setup)
        self.config, self.scale = config, nnx.Param(jnp.float32(config.scale))

    def __call__(self, batch: Batch, train: Train) -> Metrics:
        features = self.backbone(self.views(batch, train)[:, 0], train)
        episodes = features.reshape(-1, *self.config.episode(), features.shape[-1])
        support, query = jnp.split(episodes, [self.config.shot], axis=2)
        cosines = jax.vmap(prototype_scores)(support, query.reshape(len(query), -1, query.shape[-1]))
        labels = jnp.repeat(jnp.arange(self.config.way), self.config.queries)
        return classification(self.scale[...] * cosines, jnp.broadcast_to(labels, cosines.shape[:2]))
