"""Meta-Baseline (Chen et al. 2021): trains on episodes, with the scaled cosine to each class's raw mean."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx

from fsljax.core.registry import register
from fsljax.core.settings import Count, Positive
from fsljax.data.batches import Batch
from fsljax.learners import meta_baseline
from fsljax.models.layers import TrainContext
from fsljax.training.episodic import EpisodicConfig, episode_classification
from fsljax.training.objective import Metrics, Objective, Setup


@register("meta-baseline")
@dataclass
class MetaBaseline(EpisodicConfig):
    shot: Count = 1
    scale: Positive = 10.0  # The initial value of the learnt scale.

    def build(self, setup: Setup) -> Objective:
        return ScaledCosines(setup, self)


class ScaledCosines(Objective):
    def __init__(self, setup: Setup, config: MetaBaseline):
        super().__init__(setup)
        self.config, self.scale = config, nnx.Param(jnp.float32(config.scale))

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        features = self.backbone(self.views(batch, train)[:, 0], train)
        cosines = self.config.scores(meta_baseline.MetaBaselineLearner(), features[:, None], train.next_key())
        return episode_classification(self.scale[...] * cosines)
