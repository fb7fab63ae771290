"""Runs any learner on a task.

JAX compiles a function again for each new shape of its input, and real tasks come in many shapes. The driver
hides this from learners. It rounds a task's sizes (`TaskShape`), zeroes the rows of padding before
`fit`, and sets the scores of classes that have no support row to -inf after `score`.

There are two ways in:

- `answer` fits and scores one episode. Evaluation and episodic training call it under `jit` and `vmap`.
- `FittedLearner` pads one support set, fits it once, and scores queries as they arrive. `predict` uses it.
"""

import contextlib
import contextvars
import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from fsljax.core.errors import UserError
from fsljax.learners.contract import Learner, Scores
from fsljax.learners.task import UNDECLARED, Rows, Task

logger = logging.getLogger(__name__)

# Queries are scored in blocks of a fixed size, so that any number of them shares one compiled program.
_QUERY_BLOCK = 64
_PIXEL_QUERY_BLOCK = 8  # For a learner that runs the backbone on each query.
# Five shots are the most that SOC searches exactly with its seven crops, so classes this small are not
# bucketed with those of six to eight rows.
_SMALL_CLASS = 5
_LARGE = 512  # A larger count is padded by at most an eighth.
# On a CPU, LAPACK's routines wait for XLA's threads. Two concurrent callers can occupy all of those threads
# and deadlock, so only one fit or score runs at a time.
_ONE_AT_A_TIME = threading.Lock()
# Within `steady_shapes`, a task is padded to at least this many rows and classes.
_STEADY_ROWS, _STEADY_WAY = 64, 32
_steady = contextvars.ContextVar("steady", default=False)

# What `Learner.fit` returned, and a mask of the classes that have a support row.
_State = tuple[PyTree, Bool[Array, " way"]]


class TaskShape(NamedTuple):
    """The static sizes of a `Task`. Tasks of one shape and one number of rows can share a compiled program.

    `Task.map_classes` needs a static size for each class. Padding every class to the largest would waste time
    and memory, so classes of similar size are grouped into buckets, and each is padded to its bucket's size.
    For example, classes of 40, 33, 9, 5, 1 and 1 rows give the buckets `((2, 48), (1, 9), (3, 5))`: two
    classes of at most 48 rows, one of at most 9, and three of at most 5.
    """

    way: int  # The number of classes, including any that have no row.
    buckets: tuple[tuple[int, int], ...]  # Pairs of (number of classes, most rows in each), largest first.
    even: bool = False  # True if all classes have the same size and there is no padding.

    @classmethod
    def of(cls, labels: Int[np.ndarray, "task row"], way: int) -> "TaskShape":
        """Returns one shape that is large enough for each of the tasks. A label of -1 marks padding."""
        tasks, rows = labels.shape
        # Numbering the classes of all tasks consecutively lets one `bincount` count the rows of each.
        class_ids = (labels + way * np.arange(tasks)[:, None])[labels >= 0]
        shots = np.bincount(class_ids, minlength=way * tasks).reshape(-1, way)  # [task, way]
        # No task's n-th largest class has more than `sizes[n]` rows.
        sizes = np.sort(shots, axis=1).max(axis=0)[::-1].tolist()
        even = bool((shots * way == rows).all())
        return cls(way=way, buckets=_buckets(sizes), even=even)


def _buckets(sizes: list[int]) -> tuple[tuple[int, int], ...]:
    """Groups class sizes, given in descending order, into pairs of (number of classes, most rows in each).

    A bucket starts at the largest class that is left, and takes the classes that exceed the next lower power
    of two. The small classes that then remain share one last bucket. Both numbers of a pair are rounded up,
    so that similar tasks get the same buckets.
    """
    way = len(sizes)
    buckets = []
    start = 0
    while start < way:
        largest = sizes[start]
        if largest <= _SMALL_CLASS:
            stop = way
        else:
            lower_power_of_two = 2 ** ((largest - 1).bit_length() - 1)
            threshold = max(lower_power_of_two, _SMALL_CLASS)
            classes_above = sum(size > threshold for size in sizes)  # This includes the earlier buckets.
            stop = min(padded(classes_above), way)  # Rounding up may take in a few smaller classes.
        most_rows = max(padded(largest, exact=16), 1)
        buckets.append((stop - start, most_rows))
        start = stop
    return tuple(buckets)


class Answers(NamedTuple):
    """The results of `Learner.score`, `Learner.explain` and `Learner.familiarity` for some queries."""

    scores: Float[np.ndarray, "query way"]
    views: Int[np.ndarray, "query way"] | None  # The view of the query that counted most for each class.
    familiarity: Float[np.ndarray, " query"] | None  # Low for a query that belongs to none of the classes.


def padded(count: int, exact: int = 0) -> int:
    """Rounds `count` up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24..., unless it is at most `exact`.

    Beyond `_LARGE` the steps are finer, since wasted work then costs more than another compilation.
    """
    if count <= exact:
        return count
    leading_bits = 4 if count > _LARGE else 2
    step = 2 ** max(count.bit_length() - leading_bits, 0)
    return count + -count % step


@contextlib.contextmanager
def steady_shapes() -> Iterator[None]:
    """Within this context, `FittedLearner` pads generously, so that a growing support seldom recompiles."""
    token = _steady.set(True)
    try:
        yield
    finally:
        _steady.reset(token)


def nan_scores(method: str) -> UserError:
    """Returns the error to raise when a method's scores hold NaN."""
    return UserError(f"{method} gives NaN scores on these features. Check the method's settings.")


def answer(learner: Learner, task: Task) -> Scores:
    """Fits `learner` to the task and returns the scores of its queries. Call it under `jit` and `vmap`."""
    state, present = _fit(learner, task, task.query)
    scores, _, _ = _score(learner, state, present, task.query)
    return scores


def _fit(learner: Learner, task: Task, query: Rows) -> _State:
    """Returns the learner's fitted state, and a mask of the classes that have a support row."""
    if task.even:
        # The labels of an even task follow from its shape. As constants, they let XLA drop all masks and
        # searches.
        task = dataclasses.replace(task, labels=jnp.arange(task.way).repeat(len(task.labels) // task.way))
    # An even task has no padding, and a plain True says so at compile time.
    support = task.support.only(True if task.even else task.labels >= 0)
    # An inductive learner must not see the queries while it is fitted.
    task = dataclasses.replace(task, support=support, query=query if learner.needs.queries else UNDECLARED)
    with jax.default_matmul_precision("highest"):
        return learner.fit(task), task.present


def _score(
    learner: Learner, state: PyTree, present: Bool[Array, " way"], query: Rows
) -> tuple[Scores, Array | None, Array | None]:
    """Returns the fields of `Answers`. A class that is not `present` scores -inf."""
    with jax.default_matmul_precision("highest"):
        scores = jnp.where(present, learner.score(state, query), -jnp.inf)
        return scores, learner.explain(state, query), learner.familiarity(state, query)


_fit_once = jax.jit(_fit)
_score_block = jax.jit(_score)


@dataclasses.dataclass(frozen=True, eq=False)
class FittedLearner:
    """A learner that has been fitted to one support set. Calling it scores queries.

    A transductive learner's fit depends on the queries, so it keeps the support and is fitted in each call.
    """

    learner: Learner
    way: int  # The number of classes, without those of padding.
    state: _State | None  # None if the learner is transductive.
    task: Task | None  # The padded support of a transductive learner.

    @classmethod
    def fit(
        cls,
        learner: Learner,
        support: Rows,
        labels: Int[np.ndarray, " row"],
        left_out: Bool[np.ndarray, " row"] | None = None,
    ) -> Self:
        """Fits `learner` to the support, except for the rows that are labelled -1 or marked in `left_out`.

        The marked rows become padding and change no shape, so all folds of a cross-validation share their
        compiled programs.
        """
        learner, way = jax.device_put(learner), int(labels.max()) + 1
        task = _padded_task(support, labels, left_out)
        if learner.needs.queries:
            return cls(learner=learner, way=way, state=None, task=task)
        return cls(learner=learner, way=way, state=_fit_now(learner, task, UNDECLARED), task=None)

    @classmethod
    def restore(
        cls,
        learner: Learner,
        support: Rows,
        labels: Int[np.ndarray, " row"],
        stored: Mapping[str, np.ndarray],
    ) -> Self:
        """Returns what `fit` would, but takes the state from a result of `arrays`.

        The learner is fitted again unless the arrays have the names and types that `fit` now gives. Their
        shapes may differ, because they depend on the release that stored them.
        """
        if not stored or learner.needs.queries:
            return cls.fit(learner, support, labels)
        learner = jax.device_put(learner)
        # This traces the fit without running it, to learn which arrays make up the learner's state.
        template = jax.eval_shape(_fit, learner, _padded_task(support, labels), None)
        expected = {path: (x.ndim, x.dtype) for path, x in _by_path(template).items()}
        if expected != {path: (x.ndim, x.dtype) for path, x in stored.items()}:
            return cls.fit(learner, support, labels)
        leaves = jax.device_put([stored[path] for path in expected])
        state = jax.tree.unflatten(jax.tree.structure(template), leaves)
        return cls(learner=learner, way=int(labels.max()) + 1, state=state, task=None)

    def __call__(self, query: Rows) -> Answers:
        if self.learner.needs.queries or (len(query) == 1 and not _steady.get()):
            # A transductive learner must see all queries at once, and a lone query needs no full block.
            size = padded(len(query))
        else:
            size = _PIXEL_QUERY_BLOCK if self.learner.needs.pixels else _QUERY_BLOCK
        results = []
        for start in range(0, len(query), size):
            block = _padded_rows(query[start : start + size], size)
            state, present = self._state_for(block)
            with _ONE_AT_A_TIME:
                result = jax.device_get(_score_block(self.learner, state, present, block))
            block_scores = result[0]
            if np.isnan(block_scores[block.real]).any():
                raise nan_scores("The classifier")
            results.append(result)
        # Join the blocks, and drop the padding of queries and of classes. `tree.map` passes over a None.
        scores, views, familiarity = jax.tree.map(lambda *x: np.concatenate(x)[: len(query)], *results)
        scores, views = jax.tree.map(lambda x: x[:, : self.way], (scores, views))
        return Answers(scores, views, familiarity)

    def traced_scores(self, query: Rows) -> Scores:
        """Returns an inductive learner's scores. Unlike a call, it pads nothing and can be traced."""
        state, present = self._state_for(query)
        scores, _, _ = _score(self.learner, state, present, query)
        return scores[:, : self.way]

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays of the fitted state, named by their paths in the pytree.

        The result is empty for a transductive learner, which has no state until it is given queries.
        """
        return _by_path(jax.device_get(self.state))

    def _state_for(self, query: Rows) -> _State:
        if self.state is not None:
            return self.state
        assert self.task is not None
        return _fit_now(self.learner, self.task, query)


def _fit_now(learner: Learner, task: Task, query: Rows) -> _State:
    """Runs the compiled `_fit`, and waits for its result."""
    if learner.needs.pixels:
        logger.info("Fitting %s to the support's images. On a CPU that can take minutes.", learner.name)
    with _ONE_AT_A_TIME:
        return jax.block_until_ready(_fit_once(learner, task, query))


def _padded_task(
    support: Rows, labels: Int[np.ndarray, " row"], left_out: Bool[np.ndarray, " row"] | None = None
) -> Task:
    """Returns the support as a task whose numbers of rows and of classes are rounded up by `padded`."""
    rows = padded(len(labels))
    shape = TaskShape.of(labels[None], padded(int(labels.max()) + 1))
    if _steady.get():
        rows, way = max(rows, _STEADY_ROWS), max(shape.way, _STEADY_WAY)
        if support.views.shape[1] == 1:  # With several views, buckets save too much work to do without.
            shape = TaskShape(way=way, buckets=((way, rows),))
    if left_out is not None:
        labels = np.where(left_out, -1, labels)
    labels = np.pad(labels.astype(np.int32), (0, rows - len(labels)), constant_values=-1)
    return Task(
        support=_padded_rows(support, rows),
        labels=jax.device_put(labels),
        key=jax.random.key(0),
        query=UNDECLARED,
        way=shape.way,
        buckets=shape.buckets,
        even=False,
    )


def _by_path(state: PyTree) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _padded_rows(rows: Rows, count: int) -> Rows:
    """Appends zeros until there are `count` rows. The zeros in `Rows.real` mark the new rows as padding."""
    if len(rows) == count:
        return rows
    return jax.tree.map(lambda x: np.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1)), rows)
