"""Checks that a learner or a transform of your own keeps the learner contract."""

import jax
import jax.numpy as jnp
import numpy as np

from fsljax.learners import Learner, Resources, Rows, Task, Transform, TransformedLearner
from fsljax.learners.driver import FittedLearner, TaskShape, answer
from fsljax.learners.prototypes import Prototypes

_SHOTS = (3, 1, 2, 4, 3)  # The driver pads these 13 rows of 5 classes to 16 rows of 6 classes.
_QUERIES, _VIEWS, _DIM = 10, 3, 24


def check_learner(part: Learner | Transform, tolerance: float = 1e-3) -> None:
    """Runs a learner or a transform on synthetic features, and raises AssertionError if it misbehaves.

    Padding must not change the scores, and `vmap` must agree with a loop. An inductive learner must also
    ignore the other queries, and give the same scores from a stored state. `tolerance` is relative to the
    largest difference between a query's scores for the first class and for another.
    """
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(_SHOTS)), _SHOTS)
    centres = rng.normal(size=(12, 1, _DIM))

    def rows(classes: np.ndarray) -> Rows:
        noise = rng.normal(size=(len(classes), _VIEWS, _DIM))
        views = np.abs(1 + centres[classes] + noise).astype(np.float32)
        boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (len(classes), _VIEWS, 1))
        readouts = [views[:, 0, :8], views.mean(1)] if part.needs.readouts else []
        return Rows.of(views, boxes, readouts)

    def close(found: object, expected: object, fault: str) -> None:
        # Adding a constant to a query's scores changes no answer, so subtract the first class's score.
        a, b = (x - x[..., :1] for x in (np.asarray(found), np.asarray(expected)))
        assert np.isfinite(a).all(), f"{fault}: some scores are not finite."
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max(), err_msg=fault)

    assert not part.needs.pixels, "These checks have features, but no backbone."
    base = np.arange(60) % 6
    trained = {name: jnp.asarray(x, jnp.float32) for name, x in part.first_weights(_DIM, rng).items()}
    given = Resources(jnp.asarray(rows(base + 6).features), jnp.asarray(base), bank_way=6, trained=trained)
    learner = (TransformedLearner(part, Prototypes()) if isinstance(part, Transform) else part).bind(given)
    shape = TaskShape.of(labels[None], len(_SHOTS))
    query = rows(np.arange(_QUERIES) % len(_SHOTS))
    tasks = [Task(rows(labels), jnp.asarray(labels), jax.random.key(0), query, *shape) for _ in range(2)]
    stacked = jax.tree.map(lambda *columns: jnp.stack(columns), *tasks)
    together = np.asarray(jax.jit(jax.vmap(answer, (None, 0)))(learner, stacked))
    fitted, other = (FittedLearner.fit(learner, task.support, labels) for task in tasks)
    padded = [fitted(query).scores, other(query).scores]
    try:
        close(padded, together, "Padding changes the scores")
    # Only after a failure is a third program compiled, to tell whether `vmap` or padding is at fault.
    except AssertionError:
        close(together, [jax.jit(answer)(learner, task) for task in tasks], "vmap differs from a loop")
        raise
    # Cross-validation turns rows anywhere in the support into padding.
    holes = [0, 4, 9]
    order = np.insert(np.arange(len(labels)), holes, holes)
    held_out = FittedLearner.fit(learner, tasks[0].support[order], np.insert(labels, holes, -1))
    close(held_out(query).scores, together[0], "Padding among the rows changes the scores")
    if not learner.needs.queries:
        close(fitted(query[-3:]).scores, together[0][-3:], "A score depends on the other queries")
        restored = FittedLearner.restore(learner, tasks[1].support, labels, fitted.arrays())
        close(restored(query).scores, together[0], "A stored state gives other scores")
