"""The head of the linear Baseline (Chen et al. 2019)."""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive
from fsljax.learners.contract import Learner, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.damped_sgd import damped_sgd, shuffles

Layer = Float[Array, "way dim+1"]  # The last column is the bias.
_BATCH, _WEIGHT_DECAY = 4, 1e-3


@register("linear")
class LinearLearner(Learner):
    """Trains the Baseline's linear layer on the support's raw features."""

    epochs: Annotated[int, Between(1, 10_000)] = 100
    learning_rate: Positive = 0.01
    implies: ClassVar = {"transform": "raw"}

    def fit(self, task: Task) -> Layer:
        x = _with_ones(task.support)
        start_key, order_key = jax.random.split(task.key)
        bound = (x.shape[1] - 1) ** -0.5
        start = jax.random.uniform(start_key, (task.way, x.shape[1]), jnp.float32, -bound, bound)
        order = shuffles(order_key, task.labels >= 0, self.epochs)
        if len(x) + task.way >= x.shape[1]:
            return self._train(task, x, start, order)
        # The weights never leave the span of the support and their initial values, so they are trained in a
        # basis of that smaller space.
        basis, coordinates = jnp.linalg.qr(jnp.concatenate([x, start]).T)
        return self._train(task, coordinates.T[: len(x)], coordinates.T[len(x) :], order) @ basis.T

    def score(self, state: Layer, query: Rows) -> Scores:
        return _with_ones(query) @ state.T

    def _train(self, task: Task, x: Array, start: Array, order: Array) -> Array:
        classes, present = jnp.arange(task.way)[:, None], task.present[:, None]

        def gradient(weights: Array, batch: Array, targets: Array, shares: Array) -> Array:
            error = jax.nn.softmax(weights @ x[batch].T, 0, where=present) - (targets == classes)
            return (error * shares) @ x[batch] + _WEIGHT_DECAY * weights

        return damped_sgd(gradient, start, task.labels, order, _BATCH, self.learning_rate)


def _with_ones(rows: Rows) -> Float[Array, "row dim+1"]:
    """Appends a column for the bias, which is 1 in real rows and 0 in padding."""
    return jnp.concatenate([rows.features, rows.real[:, None].astype(jnp.float32)], 1)
