"""Runs one method over episodes of cached features, a chunk of episodes in each compiled call."""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fsljax.core import resources, sharding
from fsljax.core.progress import progress
from fsljax.data.episodes import AnyEpisodes
from fsljax.evaluation.method import Method
from fsljax.features.bank import given_for
from fsljax.features.files import Features
from fsljax.learners import Given, Learner, Needs, Rows, Task
from fsljax.learners.driver import Shape, answer, nan_scores
from fsljax.models import Backbone

Predictions = Int[np.ndarray, "episode query"]
_copies: weakref.WeakKeyDictionary[Features, dict[Any, Rows]] = weakref.WeakKeyDictionary()


def evaluate(
    method: Method,
    features: Features,
    episodes: AnyEpisodes,
    bank: Features | None = None,
    seed: int = 0,
    backbone: Backbone | None = None,
) -> Predictions:
    """Each query's predicted class, numbered as `episodes.query_labels` is."""
    given = given_for(method.needs, bank, backbone, shared=True)
    copies = _copies.setdefault(features, {})  # Methods that are compared share this copy.
    if (devices := sharding.replicated()) not in copies:
        copies[devices] = sharding.replicate(features.rows)
    predict, chunk = program(method.needs, episodes, features.rows, given)
    # The last chunk wraps round to the first episodes, so that all have one shape.
    numbers = np.arange(len(episodes) + -len(episodes) % chunk, dtype=np.int32).reshape(-1, chunk)
    numbers = numbers[:, sharding.host_rows(chunk)] % len(episodes)
    constants = sharding.replicate((method.bind(given).learner, np.uint32(seed)))

    def run(n: Int[np.ndarray, " episode"]) -> np.ndarray:
        return np.asarray(predict(*constants, copies[devices], sharding.shard(episode_table(episodes, n))))

    # XLA keeps small kernels on one core, so a lone CPU runs their chunks side by side. The others must go
    # one at a time: LAPACK's routines wait for XLA's threads, and two callers can hold them all.
    alone = method.needs.solver or not sharding.on_lone_cpu()
    with (
        ThreadPoolExecutor(1 if alone else min(resources.cores(), 8)) as pool,
        progress(method.text, len(numbers) * chunk, "episodes") as advance,
    ):
        results = [run(numbers[0])]  # Compiles, once.
        advance(chunk)
        for result in pool.map(run, numbers[1:]):
            results.append(result)
            advance(chunk)
    if ((predictions := np.concatenate(results)[: len(episodes)]) < 0).any():
        raise nan_scores(method.text)
    return predictions


def program(needs: Needs, episodes: AnyEpisodes, rows: Rows, given: Given) -> tuple[Any, int]:
    """Returns the jitted `predict(learner, seed, rows, table)`, and how many episodes its table holds."""
    chunk, block = _chunk_sizes(needs, episodes, rows, 0 if given.bank is None else len(given.bank))
    balanced = bool((episodes.query_labels >= 0).all())
    edges = tuple(np.cumsum([column.shape[1] for column in _columns(episodes)]).tolist())
    shape = Shape.of(episodes.support_labels, episodes.way)
    return _compiled(shape, edges, balanced, block, sharding.replicated()), chunk


def episode_table(episodes: AnyEpisodes, n: Int[np.ndarray, " episode"]) -> Int[np.ndarray, "episode column"]:
    """Puts these episodes into one array, since sending an array takes as long as several episodes."""
    return np.column_stack([*(column[n] for column in _columns(episodes)), n]).astype(np.int32, copy=False)


def _columns(episodes: AnyEpisodes) -> tuple[np.ndarray, ...]:
    return episodes.support, episodes.support_labels, episodes.query, episodes.query_labels


def accuracies(predictions: Predictions, episodes: AnyEpisodes) -> Float[np.ndarray, " episode"]:
    """In percent."""
    labels = episodes.query_labels
    return 100 * (predictions == labels).mean(1, where=labels >= 0)


def _chunk_sizes(needs: Needs, episodes: AnyEpisodes, rows: Rows, bank: int) -> tuple[int, int]:
    """The episodes of one call, and how many of them a device works on at once."""
    width = (rows.views if needs.views else rows.features)[0].size
    width += needs.readouts * sum(readout.shape[1] for readout in rows.readouts)
    floats = (episodes.support.shape[1] + episodes.query.shape[1]) * width + bank
    devices = len(sharding.devices())
    if needs.pixels:
        return devices, 1
    if sharding.on_accelerator():
        block = min(2**27 // floats, 250)
    elif needs.solver:
        block = min(2**26 // floats, 100)  # Long loops and large products want many episodes at once.
    else:
        block = 2**16 // floats  # The rest want to stay in the CPU's cache.
    each = -(-len(episodes) // devices)
    block = min(max(block, 1), each)
    # Calls of one size, since what the last has too many is computed and thrown away.
    blocks = -(-each // block)
    calls = -(-blocks // max(250 // block, 1))
    return devices * block * -(-blocks // calls), block


@functools.cache
def _compiled(
    shape: Shape, edges: tuple[int, ...], unpadded: bool, block: int, replicated: Any
) -> Callable[..., Array]:
    def predict(learner: Learner, seed: Array, rows: Rows, chunk: Array) -> Array:
        def one(episode: Array) -> Array:
            support, labels, queries, query_labels, (n,) = jnp.split(episode, edges)
            query = rows[queries].only(True if unpadded else query_labels >= 0)
            task = Task(rows[support], labels, jax.random.fold_in(jax.random.key(seed), n), query, *shape)
            scores = answer(learner, task)
            return jnp.where(jnp.isnan(scores).any(-1) & query.real, -1, scores.argmax(-1)).astype(jnp.int32)

        return jax.lax.map(one, chunk, batch_size=block if block > 1 else None)

    return jax.jit(sharding.on_each_device(predict, shared=3, split=1), out_shardings=replicated)
