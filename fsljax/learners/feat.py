"""FEAT (Ye et al. 2020), which adapts the class means by self-attention that is trained with the backbone."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Learner, Needs, Resources, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.prototypes import squared_distances

Set = Float[Array, "member dim"]
_MATRICES = "feat_query", "feat_key", "feat_value", "feat_output"


@register("feat")
class FeatLearner(Learner):
    """FEAT applies attention to the class means, and needs a backbone trained with `feat`.

    A query's score is minus its squared distance to each adapted mean, divided by `temperature`.
    """

    temperature: Positive = 64.0
    needs = Needs(trained=True, solver=False)
    implies: ClassVar = {"transform": "raw"}

    def first_weights(self, dim: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        weights = {name: rng.normal(0, dim**-0.5, (dim, dim)) for name in _MATRICES}
        weights["feat_bias"] = rng.uniform(-1, 1, dim) * dim**-0.5
        return weights | {"feat_gain": np.ones(dim), "feat_shift": np.zeros(dim)}

    def bind(self, given: Resources) -> Self:
        if not set(_MATRICES) <= set(given.trained or ()):
            raise UserError(
                "The method feat needs attention that was trained with the backbone, and there is none. "
                "Give images, and as --backbone a run of --config feat or its export."
            )
        return super().bind(given)

    def fit(self, task: Task) -> Float[Array, "way dim"]:
        return self.attend(task.class_means(task.support.features), task.present, task.key)

    def score(self, state: Float[Array, "way dim"], query: Rows) -> Scores:
        return -squared_distances(query.features, state) / self.temperature

    def attend(self, x: Set, present: Bool[Array, " member"], key: PRNGKeyArray) -> Set:
        """Applies self-attention to the members of a set. Only those that are `present` are attended to.

        This is Eq. 4 and 5 with one head, followed by the residual connection and the layer norm of the
        authors' code.
        """
        weights, keys = self.given.trained, jax.random.split(key)
        w_query, w_key, w_value, w_output = (weights[name] for name in _MATRICES)
        attention = jax.nn.softmax((x @ w_query) @ (x @ w_key).T * x.shape[1] ** -0.5, where=present)
        change = self.dropout(attention, 0.1, keys[0]) @ (x @ w_value) @ w_output + weights["feat_bias"]
        x = x + self.dropout(change, 0.5, keys[1])
        x = x - x.mean(1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + 1e-5)
        return x * weights["feat_gain"] + weights["feat_shift"]

    def dropout(self, x: Array, rate: float, key: PRNGKeyArray) -> Array:
        """Returns `x` unchanged. The training objective overrides this method to apply dropout."""
        return x
