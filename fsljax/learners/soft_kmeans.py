"""Soft k-means (Ren et al. 2018, equation 4), with the queries as the unlabelled images."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.prototypes import squared_distances

Centres = Float[Array, "way dim"]


def joint_means(
    task: Task, support: Float[Array, "row dim"], query: Float[Array, "query dim"], shares: Scores
) -> Centres:
    """Returns each class's mean over its support rows and the queries, which `shares` assigns softly."""
    totals = task.shots + shares.sum(0)
    return (task.class_sums(support) + shares.T @ query) / jnp.maximum(totals, 1)[:, None]


@register("soft-kmeans")
class SoftKMeans(Learner):
    """Refines the class means with soft labels of the queries."""

    scale: Positive = 10.0  # The paper has 1, on features whose length was learnt.
    steps: Annotated[int, Between(0, 10_000)] = 1
    needs = Needs(queries=True, solver=False)

    def fit(self, task: Task) -> Centres:
        def step(_: Array, centres: Centres) -> Centres:
            shares = jax.nn.softmax(self.score(centres, task.query), where=task.present)
            real = task.query.real[:, None]
            return joint_means(task, task.support.features, task.query.features, shares * real)

        return jax.lax.fori_loop(0, self.steps, step, task.class_means(task.support.features))

    def score(self, state: Centres, query: Rows) -> Scores:
        return -self.scale * squared_distances(query.features, state)

    def candidates(self, shot: int) -> list["SoftKMeans"]:
        return [self.replace(scale=scale) for scale in (3.0, 10.0, 30.0, 100.0)]
