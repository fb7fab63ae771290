"""Prototypical Networks (Snell et al. 2017), with the scaled cosine that COSOC's authors train them with."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.data.batches import Batch
from fsljax.methods.prototypes import prototype_scores
from fsljax.models.layers import TrainContext
from fsljax.training.episodic import EpisodicConfig, episode_classification
from fsljax.training.objective import Metrics, Objective, Setup


@register("protonet")
@dataclass
class ProtoNet(EpisodicConfig):
    scale: Positive = 10.0  # The initial value of the learnt scale.

    def build(self, setup: Setup) -> Objective:
        return Episodic(setup, self)


class Episodic(Objective):
    def __init__(self, setup: Setup, config: ProtoNet):
        super().__init__(setup)
        self.config, self.scale = config, nnx.Param(jnp.float32(config.scale))

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        features = self.backbone(self.views(batch, train)[:, 0], train)
        episodes = features.reshape(-1, *self.config.episode(), features.shape[-1])
        support, query = jnp.split(episodes, [self.config.shot], axis=2)
        cosines = jax.vmap(prototype_scores)(support, query.reshape(len(query), -1, query.shape[-1]))
        return episode_classification(self.scale[...] * cosines)
