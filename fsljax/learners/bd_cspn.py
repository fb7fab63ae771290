"""BD-CSPN (Liu et al. 2020), which rectifies the prototypes with the queries."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fsljax.core.registry import register
from fsljax.core.settings import Weight
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.prototypes import cosines
from fsljax.methods.sphere import normalize


class Rectified(NamedTuple):
    """The prototypes after rectification, and the shift that moves the queries onto the support."""

    prototypes: Float[Array, "way dim"]
    shift: Float[Array, " dim"]  # Added to each query's unit feature.
    present: Bool[Array, " way"]


def rectify(task: Task, scale: float) -> Rectified:
    """Shifts the queries so that their mean is the support's, and recomputes the prototypes with them.

    Each query is pseudo-labelled with its nearest class. A prototype is then the mean of its class's support
    rows and queries, weighted by exp(scale · cosine with the class's mean).
    """
    support, query = normalize(task.support.features), normalize(task.query.features)
    real = task.query.real
    shift = support.sum(0) / task.support.real.sum() - query.sum(0) / real.sum()
    x = jnp.concatenate([support, query + shift])
    similarity = jnp.where(task.present, cosines(x, task.class_means(support)), -2)
    labels = jnp.concatenate([task.labels, jnp.where(real, similarity[len(support) :].argmax(1), -1)])
    weights = jax.nn.softmax(scale * similarity, 0, where=labels[:, None] == jnp.arange(task.way))
    return Rectified(weights.T @ x, shift, task.present)


@register("bd-cspn")
class BdCspn(Learner):
    """BD-CSPN shifts the queries onto the support, and refines the prototypes with them."""

    scale: Weight = 10.0  # The paper's ε.
    needs = Needs(queries=True, solver=False)
    normalizes = True

    def fit(self, task: Task) -> Rectified:
        return rectify(task, self.scale)

    def score(self, state: Rectified, query: Rows) -> Scores:
        return cosines(normalize(query.features) + state.shift, state.prototypes)
