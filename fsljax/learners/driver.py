"""Runs any learner: pads its input to a few shapes, so that little is compiled, and masks its output."""

import copy
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from fsljax.core.errors import UserError
from fsljax.learners.contract import Learner, Scores
from fsljax.learners.task import UNDECLARED, Rows, Task

logger = logging.getLogger(__name__)

_BLOCK = 64  # Queries in every call but that for a lone one, so that little is compiled.
# On a CPU, LAPACK's routines wait for XLA's threads, and two callers can hold them all.
_ALONE = threading.Lock()


class Shape(NamedTuple):
    """The static part of a `Task`."""

    way: int
    buckets: tuple[tuple[int, int], ...]
    even: bool = False

    @classmethod
    def of(cls, labels: Int[np.ndarray, "task row"], way: int) -> "Shape":
        """One that serves all of these tasks."""
        cells = (labels + way * np.arange(len(labels))[:, None])[labels >= 0]
        shots = np.bincount(cells, minlength=way * len(labels)).reshape(-1, way)
        sizes, buckets, done = np.sort(shots).max(0)[::-1].tolist(), [], 0
        while done < way:
            # Five shots are the most that SOC searches exactly, so they are not padded to eight.
            above = 0 if sizes[done] <= 5 else max(2 ** ((sizes[done] - 1).bit_length() - 1), 5)
            stop = min(padded(sum(size > above for size in sizes), 1), way) if above else way
            buckets.append((stop - done, max(padded(sizes[done], 16), 1)))
            done = stop
        return cls(way, tuple(buckets), bool((shots * way == labels.shape[1]).all()))


class Answers(NamedTuple):
    scores: Float[np.ndarray, "query way"]
    views: Int[np.ndarray, "query way"] | None  # From `Learner.explain`.
    familiarity: Float[np.ndarray, " query"] | None


def padded(count: int, exact: int = 0) -> int:
    """The next of 2, 3, 4, 6, 8, 12, 16, 24..., or `count` itself up to `exact`."""
    return count if count <= exact else count + -count % 2 ** max(count.bit_length() - 2, 0)


def nan_scores(method: str) -> UserError:
    return UserError(f"{method} gives NaN scores on these features. Check the method's settings.")


def answer(learner: Learner, task: Task) -> Scores:
    """One whole task with its queries, to be run under `jit` and `vmap`."""
    return _score(learner, *_fit(learner, task, task.query), task.query)[0]


def _fit(learner: Learner, task: Task, query: Rows) -> tuple[Any, Bool[Array, " way"]]:
    if task.even:  # As constants, the labels spare XLA all masks and searches.
        task = dataclasses.replace(task, labels=jnp.arange(task.way).repeat(len(task.labels) // task.way))
    support = task.support.only(task.even or task.labels >= 0)
    task = dataclasses.replace(task, support=support, query=query if learner.needs.queries else UNDECLARED)
    with jax.default_matmul_precision("highest"):
        return learner.fit(task), task.present


def _score(learner: Learner, state: Any, present: Array, query: Rows) -> tuple[Any, ...]:
    with jax.default_matmul_precision("highest"):
        scores = jnp.where(present, learner.score(state, query), -jnp.inf)
        return scores, learner.explain(state, query), learner.familiarity(state, query)


_fit_once, _score_block = jax.jit(_fit), jax.jit(_score)


class Fitted:
    """A learner and one support, for queries that come later. Rows labelled -1 are left out."""

    def __init__(self, learner: Learner, support: Rows, labels: Int[np.ndarray, " row"]):
        self.learner, self.way, rows = jax.device_put(learner), int(labels.max()) + 1, padded(len(labels))
        shape = Shape.of(labels[None], padded(self.way))._replace(even=False)
        labels = np.pad(labels.astype(np.int32), (0, rows - len(labels)), constant_values=-1)
        support = _padded_rows(support, rows)
        self._task = Task(support, jax.device_put(labels), jax.random.key(0), UNDECLARED, *shape)

    @functools.cached_property
    def _state(self) -> tuple[Any, Array]:
        return self._fit(UNDECLARED)

    def _fit(self, query: Rows) -> tuple[Any, Array]:
        if self.learner.needs.pixels:
            logger.info(
                "Fitting %s to the support's images. On a CPU that can take minutes.", self.learner.name
            )
        with _ALONE:
            return jax.block_until_ready(_fit_once(self.learner, self._task, query))

    def __call__(self, query: Rows) -> Answers:
        together = self.learner.needs.queries
        usual = 8 if self.learner.needs.pixels else _BLOCK
        size = padded(len(query)) if together or len(query) == 1 else usual
        results = []
        for start in range(0, len(query), size):
            block = _padded_rows(query[start : start + size], size)
            state = self._fit(block) if together else self._state
            with _ALONE:
                result = jax.device_get(_score_block(self.learner, *state, block))
            if np.isnan(result[0][block.real]).any():
                raise nan_scores("The classifier")
            results.append(result)
        *by_class, familiarity = jax.tree.map(lambda *x: np.concatenate(x)[: len(query)], *results)
        scores, views = jax.tree.map(lambda x: x[:, : self.way], by_class)
        return Answers(scores, views, familiarity)

    def scorer(self) -> Callable[[Rows], Scores]:
        """A pure function with no padding, which can be traced."""
        state = self._state
        return lambda query: _score(self.learner, *state, query)[0][:, : self.way]

    def without(self, rows: Bool[np.ndarray, " row"]) -> "Fitted":
        """Those rows become padding, so all folds of a cross-validation share their compilations."""
        labels = np.array(self._task.labels)
        labels[np.flatnonzero(rows)] = -1
        other = copy.copy(self)
        other._task = dataclasses.replace(self._task, labels=jnp.asarray(labels))
        vars(other).pop("_state", None)
        return other

    def state(self) -> dict[str, np.ndarray]:
        """By key path. A transductive learner has none until it meets its queries."""
        return {} if self.learner.needs.queries else _by_path(jax.device_get(self._state))

    def restore(self, stored: Mapping[str, np.ndarray]) -> None:
        """Takes a `state()` in place of fitting, if it still has the form that `fit` gives."""
        if stored:
            like = jax.eval_shape(_fit, self.learner, self._task, None)
            old, new = ({path: (x.shape, x.dtype) for path, x in s.items()} for s in (stored, _by_path(like)))
            if old == new:
                leaves = jax.device_put([stored[path] for path in _by_path(like)])
                self._state = jax.tree.unflatten(jax.tree.structure(like), leaves)


def _by_path(state: Any) -> dict[str, Any]:
    paths = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _padded_rows(rows: Rows, count: int) -> Rows:
    if len(rows) == count:
        return rows
    return jax.tree.map(lambda x: np.pad(x, [(0, count - len(x))] + [(0, 0)] * (x.ndim - 1)), rows)
