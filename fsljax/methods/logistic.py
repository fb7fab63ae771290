"""Multinomial logistic regression on unit features, the classifier that Inv-Equ is evaluated with."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Real

from fsljax.methods.prototypes import flat_labels, unit_support
from fsljax.methods.sphere import HIGHEST, normalize

_TOLERANCE = 1e-6
_MAX_STEPS = 2000


@jax.jit
def logistic_scores(
    support: Float[ArrayLike, "way shot dim"],
    query: Float[ArrayLike, "query dim"],
    *,
    mask: Bool[ArrayLike, "way shot"] | None = None,
    c: Real[ArrayLike, ""] = 1.0,
) -> Float[Array, "query way"]:
    """Fits logistic regression to the support's unit features, and returns the queries' log-probabilities.

    The model minimises c·Σ cross-entropy + ½‖W‖², with an unpenalised intercept. This is scikit-learn's
    `LogisticRegression(C=c)`. With two classes scikit-learn fits one weight vector where this fits two, and
    the same model is its `C=2c`. `mask` marks the real images, and a class with none scores -inf.
    """
    unit, real = unit_support(support, mask)
    model = fit_logistic(unit.reshape(-1, unit.shape[-1]), flat_labels(real), len(unit), c)
    return jax.nn.log_softmax(model(normalize(jnp.asarray(query, jnp.float32))), where=real.any(axis=1))


class Affine(NamedTuple):
    """A fitted linear classifier. Calling it returns the logits (x - mean) @ weights + intercept."""

    mean: Float[Array, " dim"]
    weights: Float[Array, "dim way"]
    intercept: Float[Array, " way"]

    def __call__(self, x: Float[Array, "query dim"]) -> Float[Array, "query way"]:
        return jnp.matmul(x - self.mean, self.weights, precision=HIGHEST) + self.intercept


def fit_logistic(
    x: Float[Array, "n dim"], labels: Int[Array, " n"], way: int, c: Real[ArrayLike, ""]
) -> Affine:
    """Fits the model of `logistic_scores` to the rows `x`. Padding must be zero, and labelled -1."""
    real, targets = labels[:, None] >= 0, jax.nn.one_hot(labels, way, dtype=jnp.float32)
    # The intercept absorbs any shift, and centring removes the steep direction that all features share.
    mean = x.sum(axis=0) / jnp.maximum(real.sum(), 1)
    x = jnp.where(real, x - mean, 0)
    with jax.default_matmul_precision("highest"):
        if len(x) >= x.shape[1]:
            return Affine(mean, *_fit(x, targets, c))
        basis, coordinates = jnp.linalg.qr(x.T)  # The penalty keeps the weights in the support's span.
        weights, intercept = _fit(coordinates.T, targets, c)
        return Affine(mean, basis @ weights, intercept)


def _fit(
    x: Float[Array, "n dim"], targets: Float[Array, "n way"], c: Real[ArrayLike, ""]
) -> tuple[Float[Array, "dim way"], Float[Array, " way"]]:
    """Returns the weights and the intercept, found by Nesterov's method with gradient restarts.

    The restarts are those of O'Donoghue and Candès (2015). The softmax's Hessian never exceeds ½I (Böhning,
    1992), which gives one safe preconditioner for the whole fit. So no line search is needed, and the
    episodes of a `vmap` advance together.
    """
    dim, way, present = x.shape[1], targets.shape[1], targets.any(axis=0)
    x = jnp.concatenate([x, targets.sum(axis=1, keepdims=True)], axis=1)
    penalty = (jnp.arange(dim + 1) < dim) / jnp.asarray(c, jnp.float32)
    preconditioner = jnp.linalg.inv(x.T @ x / 2 + jnp.diag(penalty))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        weights, velocity, since_restart, steps, _ = state
        ahead = weights + since_restart / (since_restart + 3) * velocity
        error = jax.nn.softmax(x @ ahead, where=present) - targets
        gradient = x.T @ error + penalty[:, None] * ahead
        descent = preconditioner @ gradient
        velocity = ahead - descent - weights
        since_restart = jnp.where(jnp.sum(gradient * velocity) > 0, 0, since_restart + 1)
        moving = jnp.abs(descent).max() > _TOLERANCE * jnp.abs(ahead).max()
        return ahead - descent, velocity, since_restart, steps + 1, moving & (steps + 1 < _MAX_STEPS)

    zero = jnp.zeros((dim + 1, way), jnp.float32)
    start: tuple[Array, ...] = (zero, zero, jnp.int32(0), jnp.int32(0), jnp.bool(True))
    weights = jax.lax.while_loop(lambda state: state[-1], step, start)[0]
    return weights[:-1], weights[-1]
