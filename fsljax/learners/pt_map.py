"""PT-MAP (Hu et al. 2021), which assumes that every class has the same number of queries."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from fsljax.core.registry import register
from fsljax.core.settings import Between, Fraction, Positive
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.soft_kmeans import joint_means
from fsljax.learners.task import Rows, Task
from fsljax.methods.sphere import normalize
from fsljax.methods.transforms import power_transform

_TOLERANCE = 1e-4  # Sinkhorn stops when every class's relative error from its share is at most this.
_MOST_SWEEPS = 1000
_FLOOR = -50.0  # The lowest logit, so that a class which no query is near can still be scaled up in float32.


class Mixture(NamedTuple):
    """The fitted state of `PtMap`."""

    centres: Float[Array, "way dim"]
    priors: Float[Array, " way"]  # Sinkhorn's scaling factor for each class. It is 0 for an absent class.


@register("pt-map")
class PtMap(Learner):
    """PT-MAP applies a power transform, and refines the class means by optimal transport of the queries."""

    steps: Annotated[int, Between(0, 10_000)] = 20
    rate: Fraction = 0.2
    scale: Positive = 10.0  # The paper's λ.
    exponent: Positive = 0.5
    needs = Needs(queries=True, solver=False)
    normalizes = True

    def fit(self, task: Task) -> Mixture:
        support, query = self._prepared(task.support), self._prepared(task.query)

        def transported(state: Mixture) -> tuple[Scores, Array]:
            return _sinkhorn(self._logits(query, state.centres), task.query.real, task.present, state.priors)

        def step(_: Array, state: Mixture) -> Mixture:
            shares, priors = transported(state)
            move = joint_means(task, support, query, shares) - state.centres
            return Mixture(state.centres + self.rate * move, priors)

        start = Mixture(task.class_means(support), task.present.astype(jnp.float32))
        state = jax.lax.fori_loop(0, self.steps, step, start)
        return Mixture(state.centres, transported(state)[1])

    def score(self, state: Mixture, query: Rows) -> Scores:
        """Returns the logarithm of the transport plan, up to a constant for each query."""
        return jnp.log(state.priors) + self._logits(self._prepared(query), state.centres).T

    def _logits(self, x: Float[Array, "query dim"], centres: Array) -> Float[Array, "way query"]:
        """Returns -scale · squared distance, without the query's squared length, which all classes share."""
        return self.scale * (2 * centres @ x.T - jnp.square(centres).sum(1, keepdims=True))

    def _prepared(self, rows: Rows) -> Float[Array, "row dim"]:
        """Power-transforms, centres and normalises the features. The rows are centred on their own mean."""
        real = rows.real[:, None]
        x = normalize(power_transform(rows.features + 1e-6, self.exponent)) * real
        return normalize(x - x.sum(0) / real.sum()) * real


def _sinkhorn(
    logits: Float[Array, "way query"],
    real: Bool[Array, " query"],
    present: Bool[Array, " way"],
    priors: Float[Array, " way"],
) -> tuple[Scores, Float[Array, " way"]]:
    """Scales exp(logits) so that each query's entries sum to 1 and all classes have the same total.

    Returns this transport plan and the classes' scaling factors. `priors` holds the factors to start from,
    which are those of the previous call.
    """
    peaks = logits.max(0, where=present[:, None], initial=-jnp.inf)
    kernel, share = jnp.exp(jnp.clip(logits - peaks, _FLOOR, 0)), real.sum() / present.sum()

    def plan(priors: Array) -> Array:
        scaled = kernel * priors[:, None]
        return scaled * (real / scaled.sum(0))

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        priors, _, count = state
        excess = jnp.where(present, plan(priors).sum(1) / share, 1)
        return priors / excess, jnp.abs(excess - 1).max(), count + 1

    start = priors / priors.max(), jnp.float32(1), jnp.int32(0)
    priors = jax.lax.while_loop(lambda s: (s[1] > _TOLERANCE) & (s[2] < _MOST_SWEEPS), sweep, start)[0]
    return plan(priors).T, priors
