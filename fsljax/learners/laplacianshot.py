"""LaplacianShot (Ziko et al. 2020), which asks neighbouring queries to agree."""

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
    """LaplacianShot: the nearest prototype, smoothed over the graph of the queries."""

    weight: Weight = 0.7  # The paper's λ.
    neighbours: Annotated[int, Between(1, 100)] = 2  # The authors' 3 counts the query itself.
    steps: Annotated[int, Between(0, 10_000)] = 20
    rectify: bool = True  # BD-CSPN's prototypes and shift, in place of class means.
    scale: Weight = 10.0  # BD-CSPN's ε.
    needs, normalizes = Needs(queries=True, solver=False), True
    authors_imply: ClassVar = {"transform": "simpleshot"}

    def fit(self, task: Task) -> bd_cspn.Rectified:
        if self.rectify:
            return bd_cspn.rectify(task, self.scale)
        means = task.class_means(normalize(task.support.features))
        return bd_cspn.Rectified(means, jnp.zeros_like(means[0]), task.present)

    def score(self, state: bd_cspn.Rectified, query: Rows) -> Scores:
        x = normalize(query.features)
        unary = jnp.where(state.present, -squared_distances(x + state.shift, state.prototypes), -jnp.inf)
        neighbours, unary = _neighbours(x, query.real, self.neighbours).T, unary.T  # Queries vectorise best.

        def step(_: Array, logits: Array) -> Array:
            votes = jax.nn.softmax(logits, 0).take(neighbours, 1, mode="fill", fill_value=0)
            return unary + self.weight * votes.sum(1)

        return jax.lax.fori_loop(0, self.steps, step, unary).T

    def candidates(self, shot: int) -> list["LaplacianShot"]:
        return [self.replace(weight=weight) for weight in (0.1, 0.3, 0.5, 0.7, 1.0)]


def _neighbours(
    x: Float[Array, "query dim"], real: Bool[Array, " query"], count: int
) -> Int[Array, "query count"]:
    """Of each unit feature. Where there are too few, the rest lie past the last query."""
    places = jnp.arange(len(x))

    def take_nearest(nearness: Array, _: None) -> tuple[Array, Array]:
        chosen = jnp.where((nearness == nearness.max()) & (nearness > -jnp.inf), places, len(x)).min()
        return jnp.where(places == chosen, -jnp.inf, nearness), chosen

    def of(row: Array, own: Array) -> Array:
        # On a CPU, `top_k` sorts every row.
        return jax.lax.scan(take_nearest, jnp.where(real & (places != own), x @ row, -jnp.inf), length=count)[
            1
        ]

    return map_in_blocks(of, (x, places), len(x))
