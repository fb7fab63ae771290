"""LaplacianShot (Ziko et al. 2020), which encourages neighbouring queries to take the same label."""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from fsljax.core.registry import register
from fsljax.core.settings import Between, Weight
from fsljax.learners import bd_cspn
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.blocks import map_in_blocks
from fsljax.methods.prototypes import squared_distances
from fsljax.methods.sphere import normalize


@register("laplacianshot")
class LaplacianShot(Learner):
    """LaplacianShot smooths nearest-prototype scores over the graph of neighbouring queries."""

    weight: Weight = 0.7  # The paper's λ.
    neighbours: Annotated[int, Between(1, 100)] = 2  # The authors' 3 counts the query itself.
    steps: Annotated[int, Between(0, 10_000)] = 20
    rectify: bool = True  # Uses BD-CSPN's prototypes and shift in place of the class means.
    scale: Weight = 10.0  # BD-CSPN's ε.
    needs = Needs(queries=True, solver=False)
    normalizes = True
    authors_imply: ClassVar = {"transform": "simpleshot"}

    def fit(self, task: Task) -> bd_cspn.Rectified:
        if self.rectify:
            return bd_cspn.rectify(task, self.scale)
        means = task.class_means(normalize(task.support.features))
        return bd_cspn.Rectified(means, jnp.zeros_like(means[0]), task.present)

    def score(self, state: bd_cspn.Rectified, query: Rows) -> Scores:
        x = normalize(query.features)
        unary = jnp.where(state.present, -squared_distances(x + state.shift, state.prototypes), -jnp.inf)
        # The loop vectorises best with the queries on the last axis.
        neighbours = _neighbours(x, query.real, self.neighbours).T
        unary = unary.T

        def step(_: Array, logits: Array) -> Array:
            votes = jax.nn.softmax(logits, 0).take(neighbours, 1, mode="fill", fill_value=0)
            return unary + self.weight * votes.sum(1)

        return jax.lax.fori_loop(0, self.steps, step, unary).T

    def candidates(self, shot: int) -> list["LaplacianShot"]:
        return [self.replace(weight=weight) for weight in (0.1, 0.3, 0.5, 0.7, 1.0)]


def _neighbours(
    x: Float[Array, "query dim"], real: Bool[Array, " query"], count: int
) -> Int[Array, "query count"]:
    """Returns the indices of each query's `count` nearest real queries, given unit features.

    If there are too few, the remaining indices are `len(x)`, which is out of bounds.
    """
    indices = jnp.arange(len(x))

    def take_nearest(cosines: Array, _: None) -> tuple[Array, Array]:
        chosen = jnp.where((cosines == cosines.max()) & (cosines > -jnp.inf), indices, len(x)).min()
        return jnp.where(indices == chosen, -jnp.inf, cosines), chosen

    def neighbours_of(row: Array, own_index: Array) -> Array:
        cosines = jnp.where(real & (indices != own_index), x @ row, -jnp.inf)
        # The neighbours are taken one at a time, because on a CPU `top_k` sorts the whole row.
        _, chosen = jax.lax.scan(take_nearest, cosines, length=count)
        return chosen

    return map_in_blocks(neighbours_of, (x, indices), len(x))
