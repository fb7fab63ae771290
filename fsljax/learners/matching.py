"""Matching Networks (Vinyals et al. 2016, equation 1), without the LSTMs, which need training."""

import jax
import jax.numpy as jnp

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.nearest import Memory
from fsljax.learners.task import Rows, Task
from fsljax.methods.prototypes import cosines


@register("matching")
class Matching(Learner):
    """Matching Networks give each class its share of a softmax over the support's images."""

    scale: Positive = 1.0
    needs = Needs(solver=False)
    normalizes = True

    def fit(self, task: Task) -> Memory:
        return Memory.of(task)

    def score(self, state: Memory, query: Rows) -> Scores:
        """Returns the logarithm of each class's share, up to a constant for each query.

        At a large `scale` the share itself would round to 0.
        """
        logits = self.scale * cosines(query.features, state.features).T
        peaks = state.class_maxima(logits)
        sums = jax.ops.segment_sum(jnp.exp(logits - peaks[state.labels]), state.labels, len(peaks))
        return (peaks + jnp.log(sums)).T

    def candidates(self, shot: int) -> list["Matching"]:
        return [self.replace(scale=scale) for scale in (1.0, 3.0, 10.0, 30.0, 100.0)] if shot != 1 else []
