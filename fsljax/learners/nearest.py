"""The nearest-neighbour classifier."""

from typing import NamedTuple, Self

import jax
from jaxtyping import Array, Bool, Float, Int

from fsljax.core.registry import register
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.prototypes import squared_distances


class Memory(NamedTuple):
    """The whole support, for methods that compare a query with each of its rows."""

    features: Float[Array, "row dim"]
    labels: Int[Array, " row"]
    present: Bool[Array, " way"]

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.support.features, task.labels, task.present)

    def class_maxima(self, x: Float[Array, "row query"]) -> Float[Array, "way query"]:
        return jax.ops.segment_max(x, self.labels, len(self.present))


@register("nearest")
class Nearest(Learner):
    """Chooses the class of the nearest support image."""

    needs = Needs(solver=False)

    def fit(self, task: Task) -> Memory:
        return Memory.of(task)

    def score(self, state: Memory, query: Rows) -> Scores:
        return state.class_maxima(-squared_distances(state.features, query.features)).T
