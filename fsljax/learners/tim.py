"""Transductive information maximisation (Boudiaf et al. 2020), by gradient descent."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive, Weight
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.prototypes import squared_distances
from fsljax.methods.sphere import normalize

ClassWeights = Float[Array, "way dim"]
_ABSENT = -1e9  # A logit of -inf would make the entropies' gradients NaN.


@register("tim")
class Tim(Learner):
    """TIM fits the support while making its predictions for the queries confident and balanced."""

    steps: Annotated[int, Between(0, 100_000)] = 1000
    learning_rate: Positive = 1e-4
    scale: Positive = 7.5  # Half of the paper's τ.
    supervised: Weight = 0.1  # The weight of the support's cross-entropy.
    marginal: Weight = 1.0  # The weight of the entropy of the queries' mean prediction, which is maximised.
    conditional: Weight = 0.1  # The weight of the entropy of each query's prediction, which is minimised.
    needs = Needs(queries=True, solver=False)
    normalizes = True

    def fit(self, task: Task) -> ClassWeights:
        support, present = normalize(task.support.features), task.present[:, None]
        x = jnp.concatenate([support, normalize(task.query.features)])
        # Both span all rows of `x`. A sum weighted by `targets` is a mean over the support, and a sum
        # weighted by `shares` is a mean over the queries.
        targets = jnp.pad(task.onehot.T / task.support.real.sum(), ((0, 0), (0, len(task.query))))
        shares = jnp.pad(task.query.real / task.query.real.sum(), (len(support), 0))

        def loss(weights: ClassWeights) -> Array:
            logits = self.scale * (2 * weights @ x.T - jnp.square(weights).sum(1, keepdims=True))
            log_p = jax.nn.log_softmax(jnp.where(present, logits, _ABSENT), 0)
            p = jnp.exp(log_p) * shares
            mean = p.sum(1)
            each = self.supervised * targets + self.conditional * p
            return self.marginal * (mean * jnp.log(mean + 1e-12)).sum() - (each * log_p).sum()

        def step(_: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            updates, moments = adam.update(jax.grad(loss)(state[0]), state[1])
            return state[0] + updates, moments

        adam = optax.adam(self.learning_rate)
        start = task.class_means(support)
        return jax.lax.fori_loop(0, self.steps, step, (start, adam.init(start)))[0]

    def score(self, state: ClassWeights, query: Rows) -> Scores:
        return -self.scale * squared_distances(normalize(query.features), state)
