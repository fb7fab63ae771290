"""FEAT (Ye et al. 2020): trains the learner `feat` and its backbone together, on episodes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fsljax.core.registry import register
from fsljax.core.settings import Count, Positive, Weight
from fsljax.data.batches import Batch
from fsljax.learners import Resources, feat
from fsljax.methods.prototypes import squared_distances
from fsljax.models.layers import TrainContext, dropout
from fsljax.training.episodic import EpisodicConfig, episode_classification
from fsljax.training.objective import Metrics, Objective, Setup


@register("feat")
@dataclass
class Feat(EpisodicConfig):
    shot: Count = 1
    weight: Weight = 0.01  # The weight of the contrastive loss. At five shots the authors use 0.1.
    temperature: Positive = 64.0  # The temperature of the contrastive loss. At five shots the authors use 32.

    def build(self, setup: Setup) -> Objective:
        return SetToSet(setup, self)


class _InTraining(feat.FeatLearner):
    """The learner `feat`, with dropout turned on."""

    def dropout(self, x: Array, rate: float, key: PRNGKeyArray) -> Array:
        return dropout(x, rate, TrainContext(key))


class SetToSet(Objective):
    """Trains the backbone and FEAT's attention on the episodes' cross-entropy plus a contrastive loss."""

    def __init__(self, setup: Setup, config: Feat):
        super().__init__(setup)
        self.config = config
        rng = np.random.default_rng(np.asarray(jax.random.key_data(setup.rngs.params())))
        weights = feat.FeatLearner().first_weights(self.backbone.dim, rng)
        self.backbone.carry({name: jnp.asarray(value, jnp.float32) for name, value in weights.items()})

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        config = self.config
        features = self.backbone(self.views(batch, train)[:, 0], train)
        learner = _InTraining().bind(Resources(trained=self.backbone.carried()))
        metrics = episode_classification(config.scores(learner, features[:, None], train.next_key()))

        # Eq. 7: a class's support and queries pass through the attention together, and give its centre.
        way, size = config.episode()
        dim = features.shape[1]
        classes = features.reshape(-1, size, dim)
        keys = jax.random.split(train.next_key(), len(classes))
        centres = jax.vmap(learner.attend, (0, None, 0))(classes, jnp.ones(size, bool), keys).mean(1)
        distances = jax.vmap(squared_distances)(
            features.reshape(-1, way * size, dim), centres.reshape(-1, way, dim)
        )
        contrast = episode_classification(-distances / config.temperature)["loss"]
        return metrics | {"loss": metrics["loss"] + config.weight * contrast, "contrast": contrast}
