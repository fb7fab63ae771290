"""The contract's checks, for a learner or a transform of your own."""

import jax
import jax.numpy as jnp
import numpy as np

from fsljax.learners import Chain, Given, Learner, Rows, Task, Transform
from fsljax.learners.driver import Fitted, Shape, answer
from fsljax.learners.prototypes import Prototypes

_SHOTS = (3, 1, 2, 4, 3)  # Thirteen rows of five classes, which a driver pads to sixteen of six.
_QUERIES, _VIEWS, _DIM = 10, 3, 24


def check_learner(part: Learner | Transform, tolerance: float = 1e-3) -> None:
    """Raises AssertionError unless, on synthetic features, padding changes nothing, `vmap` equals a loop, a
    stored state gives the same scores, and an inductive learner ignores the other queries."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(len(_SHOTS)), _SHOTS)
    centres = rng.normal(size=(12, 1, _DIM))

    def rows(classes: np.ndarray) -> Rows:
        views = np.abs(1 + centres[classes] + rng.normal(size=(len(classes), _VIEWS, _DIM))).astype(
            np.float32
        )
        boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (len(classes), _VIEWS, 1))
        return Rows.of(views, boxes, [views[:, 0, :8], views.mean(1)] * part.needs.readouts)

    def close(found: object, expected: object, fault: str) -> None:
        # A constant for each query changes no answer.
        a, b = (x - x[..., :1] for x in (np.asarray(found), np.asarray(expected)))
        assert np.isfinite(a).all(), f"{fault}: some scores are not finite."
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), err_msg=fault)

    assert not part.needs.pixels, "These checks have features, but no backbone."
    base = np.arange(60) % 6
    trained = {name: jnp.asarray(x, jnp.float32) for name, x in part.first_weights(_DIM, rng).items()}
    given = Given(jnp.asarray(rows(base + 6).features), jnp.asarray(base), bank_way=6, trained=trained)
    learner = (Chain(part, Prototypes()) if isinstance(part, Transform) else part).bind(given)
    shape, query = Shape.of(labels[None], len(_SHOTS)), rows(np.arange(_QUERIES) % len(_SHOTS))
    tasks = [Task(rows(labels), jnp.asarray(labels), jax.random.key(0), query, *shape) for _ in range(2)]
    stacked = jax.tree.map(lambda *columns: jnp.stack(columns), *tasks)
    together = np.asarray(jax.jit(jax.vmap(answer, (None, 0)))(learner, stacked))
    fitted, other = (Fitted(learner, task.support, labels) for task in tasks)
    padded = [fitted(query).scores, other(query).scores]
    try:
        close(padded, together, "Padding changes the scores")
    except AssertionError:  # Only then is a third program compiled, to tell which of the two is at fault.
        close(together, [jax.jit(answer)(learner, task) for task in tasks], "vmap differs from a loop")
        raise
    # Cross-validation makes padding of rows anywhere in the support.
    holes = [0, 4, 9]
    order = np.insert(np.arange(len(labels)), holes, holes)
    held_out = Fitted(learner, tasks[0].support[order], np.insert(labels, holes, -1))
    close(held_out(query).scores, together[0], "Padding among the rows changes the scores")
    if not learner.needs.queries:
        close(fitted(query[-3:]).scores, together[0][-3:], "A score depends on the other queries")
        other.restore(fitted.state())
        close(other(query).scores, together[0], "A stored state gives other scores")
