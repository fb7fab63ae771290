"""The default of `predict`."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.discriminant import Discriminant, fit_discriminant
from fsljax.methods.sphere import normalize


@register("adapt")
class Adapt(Learner):
    """A discriminant on several layers, which discounts what varies within the support's classes."""

    shrinkage: Positive = 0.3
    needs, normalizes = Needs(readouts=True), True
    implies: ClassVar = {"views": "whole"}

    def fit(self, task: Task) -> Discriminant:
        return fit_discriminant(_joined(task.support), task.labels, task.way, self.shrinkage)

    def score(self, state: Discriminant, query: Rows) -> Scores:
        return -state.distances(_joined(query))

    def familiarity(self, state: Discriminant, query: Rows) -> Float[Array, " query"]:
        return self.score(state, query).max(1)


def _joined(rows: Rows) -> Float[Array, "row dim"]:
    # The last readout is the feature, before the method's transform.
    return jnp.concatenate([normalize(x) for x in (*rows.readouts[:-1], rows.features)], axis=1)
