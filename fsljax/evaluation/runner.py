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
from fsljax.data.episodes import Episodes
from fsljax.features.bank import given_for
from fsljax.features.method import Method
from fsljax.features.stored import Features
from fsljax.learners import Learner, Needs, Resources, Rows, Task
from fsljax.learners.driver import TaskShape, answer, nan_scores
from fsljax.models import Backbone

Predictions = Int[np.ndarray, "episode query"]
# The copies of each `Features` on the devices. They are freed with it.
_copies: weakref.WeakKeyDictionary[Features, dict[Any, Rows]] = weakref.WeakKeyDictionary()


def evaluate(
    method: Method,
    features: Features,
    episodes: Episodes,
    bank: Features | None = None,
    seed: int = 0,
    backbone: Backbone | None = None,
) -> Predictions:
    """Returns each query's predicted class, numbered as in `episodes.query_labels`."""
    given = given_for(method.needs, bank, backbone, shared=True)
    copies = _copies.setdefault(features, {})  # Methods that are compared share this copy.
    devices = sharding.replicated()
    if devices not in copies:
        copies[devices] = sharding.replicate(features.rows)
    predict, chunk = program(method.needs, episodes, features.rows, given)
    # The last chunk wraps round to the first episodes, so that all have one shape.
    numbers = np.arange(len(episodes) + -len(episodes) % chunk, dtype=np.int32).reshape(-1, chunk)
    numbers = numbers[:, sharding.host_rows(chunk)] % len(episodes)
    constants = sharding.replicate((method.bind(given).learner, np.uint32(seed)))

    def run(n: Int[np.ndarray, " episode"]) -> np.ndarray:
        return np.asarray(predict(*constants, copies[devices], sharding.shard(episode_table(episodes, n))))

    # XLA keeps small kernels on one core, so a lone CPU runs their chunks in parallel threads. The chunks of
    # a solver must run one at a time: LAPACK's routines wait for XLA's threads, and two callers can occupy
    # all of those threads.
    serial = method.needs.solver or not sharding.on_lone_cpu()
    with (
        ThreadPoolExecutor(1 if serial else min(resources.cores(), 8)) as pool,
        progress(method.text, len(numbers) * chunk, "episodes") as advance,
    ):
        results = [run(numbers[0])]  # The first chunk runs alone, so that the program is compiled once.
        advance(chunk)
        for result in pool.map(run, numbers[1:]):
            results.append(result)
            advance(chunk)
    predictions = np.concatenate(results)[: len(episodes)]
    if (predictions < 0).any():  # -1 marks a query with NaN scores.
        raise nan_scores(method.text)
    return predictions


def program(needs: Needs, episodes: Episodes, rows: Rows, given: Resources) -> tuple[Any, int]:
    """Returns the jitted `predict(learner, seed, rows, table)`, and how many episodes its table holds."""
    chunk, block = _chunk_sizes(needs, episodes, rows, 0 if given.bank is None else len(given.bank))
    unpadded = bool((episodes.query_labels >= 0).all())
    edges = tuple(np.cumsum([column.shape[1] for column in _columns(episodes)]).tolist())
    shape = TaskShape.of(episodes.support_labels, episodes.way)
    return _compiled(shape, edges, unpadded, block, sharding.replicated()), chunk


def episode_table(episodes: Episodes, n: Int[np.ndarray, " episode"]) -> Int[np.ndarray, "episode column"]:
    """Packs the episodes numbered `n` into one array, with a row for each.

    A row holds the support's indices and labels, the queries' indices and labels, and the episode's number.
    One array is used because sending an array to a device takes as long as running several episodes.
    """
    return np.column_stack([*(column[n] for column in _columns(episodes)), n]).astype(np.int32, copy=False)


def _columns(episodes: Episodes) -> tuple[np.ndarray, ...]:
    return episodes.support, episodes.support_labels, episodes.query, episodes.query_labels


def accuracies(predictions: Predictions, episodes: Episodes) -> Float[np.ndarray, " episode"]:
    """Returns the accuracy of each episode, in percent."""
    labels = episodes.query_labels
    return 100 * (predictions == labels).mean(1, where=labels >= 0)


def _chunk_sizes(needs: Needs, episodes: Episodes, rows: Rows, bank: int) -> tuple[int, int]:
    """Returns how many episodes one call takes (a chunk), and how many a device runs at once (a block)."""
    width = (rows.views if needs.views else rows.features)[0].size
    if needs.readouts:
        width += sum(readout.shape[1] for readout in rows.readouts)
    floats = (episodes.support.shape[1] + episodes.query.shape[1]) * width + bank  # For one episode.
    devices = len(sharding.devices())
    if needs.pixels:
        return devices, 1
    if sharding.on_accelerator():
        block = min(2**27 // floats, 250)
    elif needs.solver:
        block = min(2**26 // floats, 100)  # Long loops and large products gain from many episodes at once.
    else:
        block = 2**16 // floats  # Other methods are fastest while their data stays in the CPU's cache.
    per_device = -(-len(episodes) // devices)
    block = min(max(block, 1), per_device)
    # The blocks are spread evenly over the calls, because the last call is filled up with episodes whose
    # results are thrown away.
    blocks = -(-per_device // block)
    calls = -(-blocks // max(250 // block, 1))
    blocks_per_call = -(-blocks // calls)
    return devices * block * blocks_per_call, block


@functools.cache
def _compiled(
    shape: TaskShape, edges: tuple[int, ...], unpadded: bool, block: int, replicated: Any
) -> Callable[..., Array]:
    """Returns the jitted function that predicts a chunk of episodes, given as an `episode_table`.

    `edges` are the columns at which a row of that table is split. `unpadded` says that no query is padding.
    """

    def predict(learner: Learner, seed: Array, rows: Rows, chunk: Array) -> Array:
        def one(episode: Array) -> Array:
            support, labels, queries, query_labels, (n,) = jnp.split(episode, edges)
            query = rows[queries].only(True if unpadded else query_labels >= 0)
            task = Task(
                support=rows[support],
                labels=labels,
                key=jax.random.fold_in(jax.random.key(seed), n),
                query=query,
                way=shape.way,
                buckets=shape.buckets,
                even=shape.even,
            )
            scores = answer(learner, task)
            return jnp.where(jnp.isnan(scores).any(-1) & query.real, -1, scores.argmax(-1)).astype(jnp.int32)

        return jax.lax.map(one, chunk, batch_size=block if block > 1 else None)

    return jax.jit(sharding.on_each_device(predict, shared=3, split=1), out_shardings=replicated)
