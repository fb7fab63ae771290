"""A user's config file, with a backbone and an objective made of Flax's own layers."""

import jax
import jax.numpy as jnp
from flax import nnx

import fsljax
from fsljax.config import Config, EvalConfig, ObjectiveConfig, TrainConfig, ValidationConfig
from fsljax.models import Backbone, BackboneConfig
from fsljax.training.objective import Objective, classification


@fsljax.register("own-net")
class Net(Backbone):
    channels = 4

    def __init__(self, config, *, rngs):
        super().__init__(config)
        self.linear, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout, self.gain = nnx.Dropout(0.5, rngs=rngs), nnx.Param(jnp.ones(()))

    def stages(self):
        return [lambda x, train: self.gain * self.dropout(jax.nn.relu(self.norm(self.linear(x))))]


@fsljax.register("own-loss")
class Loss(ObjectiveConfig):
    rate: float = 0.1
    cap: float | None = None

    def build(self, setup):
        return Training(setup, self.rate)


class Training(Objective):
    def __init__(self, setup, rate):
        super().__init__(setup)
        self.dropout = nnx.Dropout(rate, rngs=setup.rngs)
        self.head = nnx.Linear(self.backbone.dim, setup.classes, rngs=setup.rngs)

    def __call__(self, batch, train):
        features = self.backbone(batch.pixels[:, 0] / 255, train)
        return classification(self.head(self.dropout(features)), batch.labels)


def get_config():
    config = Config(backbone=BackboneConfig("own-net", image_size=4))
    config.train = TrainConfig(Loss(), steps=4, batch_size=8, validation=ValidationConfig(every=0))
    config.eval = EvalConfig(("proto",), way=3, shots=(2,), queries=3, episodes=10)
    config.runtime.checkpoint_every = 2
    return config
