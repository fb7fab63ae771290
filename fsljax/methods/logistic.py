"""Multinomial logistic regression on unit features, the classifier that Inv-Equ is evaluated with."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Real

from fsljax.methods.prototypes import unit_support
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
    """Log-probabilities of the model that minimises c·Σ cross-entropy + ½‖W‖², with a free intercept.

    This is scikit-learn's `LogisticRegression(C=c)`. With two classes scikit-learn fits one weight vector
    where this fits two, and the same model is its `C=2c`. `mask` marks the real images, and a class with
    none scores -inf.
    """
    unit, real = unit_support(support, mask)
    way, shot, dim = unit.shape
    # The intercept absorbs any shift, and centring removes the steep direction that all features share.
    mean = unit.sum(axis=(0, 1)) / jnp.maximum(real.sum(), 1)
    x = jnp.where(real[..., None], unit - mean, 0).reshape(way * shot, dim)
    with jax.default_matmul_precision("highest"):
        if way * shot < dim:  # The penalty keeps the weights in the support's span.
            basis, coordinates = jnp.linalg.qr(x.T)
            weights, intercept = _fit(coordinates.T, real, c)
            weights = basis @ weights
        else:
            weights, intercept = _fit(x, real, c)
    centred = normalize(jnp.asarray(query, jnp.float32)) - mean
    logits = jnp.matmul(centred, weights, precision=HIGHEST) + intercept
    return jax.nn.log_softmax(logits, where=real.any(axis=1))


def _fit(
    x: Float[Array, "n dim"], real: Bool[Array, "way shot"], c: Real[ArrayLike, ""]
) -> tuple[Float[Array, "dim way"], Float[Array, " way"]]:
    """Nesterov's method with gradient restarts (O'Donoghue and Candès, 2015).

    The softmax's Hessian never exceeds ½I (Böhning, 1992), which gives one safe preconditioner for the
    whole fit. So no line search is needed, and the episodes of a `vmap` advance together.
    """
    way, shot = real.shape
    n, dim = x.shape
    x = jnp.concatenate([x, jnp.ones((n, 1), jnp.float32)], axis=1) * real.reshape(n, 1)
    targets = jnp.repeat(jnp.eye(way, dtype=jnp.float32), shot, axis=0)
    penalty = (jnp.arange(dim + 1) < dim) / jnp.asarray(c, jnp.float32)
    preconditioner = jnp.linalg.inv(x.T @ x / 2 + jnp.diag(penalty))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        weights, velocity, run, steps, _ = state
        ahead = weights + run / (run + 3) * velocity
        error = jax.nn.softmax(x @ ahead, where=real.any(axis=1)) - targets
        gradient = x.T @ error + penalty[:, None] * ahead
        descent = preconditioner @ gradient
        velocity = ahead - descent - weights
        run = jnp.where(jnp.sum(gradient * velocity) > 0, 0, run + 1)
        moving = jnp.abs(descent).max() > _TOLERANCE * jnp.abs(ahead).max()
        return ahead - descent, velocity, run, steps + 1, moving & (steps + 1 < _MAX_STEPS)

    zero = jnp.zeros((dim + 1, way), jnp.float32)
    start: tuple[Array, ...] = (zero, zero, jnp.int32(0), jnp.int32(0), jnp.bool(True))
    weights = jax.lax.while_loop(lambda state: state[-1], step, start)[0]
    return weights[:-1], weights[-1]
