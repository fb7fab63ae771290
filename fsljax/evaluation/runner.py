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

from fsljax.core import sharding
from fsljax.core.errors import UserError
from fsljax.data.episodes import Episodes
from fsljax.evaluation.method import Method, pool_views
from fsljax.features.files import Features

_copies: weakref.WeakKeyDictionary[Features, dict[Any, Array]] = weakref.WeakKeyDictionary()


def evaluate(
    method: Method, features: Features, episodes: Episodes, bank: Features | None = None, seed: int = 0
) -> Int[np.ndarray, "episode way query"]:
    """Each query's predicted class, as a row of its episode: [e, c, q] is right if it equals c."""
    base = _bank(method, features, bank)
    method = method.with_bank(len(base))
    vectors = _on_device(features, pooled=not method.classifier.part.per_crop)
    chunk, block = _chunk_sizes(method, episodes, vectors.shape, len(base))
    # The last chunk wraps round to the first episodes, so that all have one shape.
    numbers = np.arange(len(episodes) + -len(episodes) % chunk, dtype=np.int32).reshape(-1, chunk)
    numbers = numbers[:, sharding.host_rows(chunk)] % len(episodes)
    predict = _compiled(episodes.shot, block, sharding.replicated())
    constants = sharding.replicate((method, np.uint32(seed)))

    def run(n: Int[np.ndarray, " episode"]) -> np.ndarray:
        return np.asarray(predict(*constants, vectors, base, *sharding.shard((episodes.indices[n], n))))

    # XLA keeps small kernels on one core, so a lone CPU runs their chunks side by side. The others must go
    # one at a time: LAPACK's routines wait for XLA's threads, and two callers can hold them all.
    side_by_side = not (sharding.on_accelerator() or len(sharding.devices()) > 1 or _heavy(method, len(base)))
    with ThreadPoolExecutor(min(sharding.cores(), 8) if side_by_side else 1) as pool:
        first = run(numbers[0])  # Compiles, once.
        return np.concatenate([first, *pool.map(run, numbers[1:])])[: len(episodes)]


def accuracies(predictions: Int[np.ndarray, "episode way query"]) -> Float[np.ndarray, " episode"]:
    """In percent."""
    return 100 * (predictions == np.arange(predictions.shape[1])[:, None]).mean((1, 2))


def no_bank(method: Method) -> UserError:
    return UserError(
        f"The method {method.text} needs features of base classes. Give images or a feature file with "
        "--base, or use tcpr-support, which needs none."
    )


def check_bank(features: Any, bank: Any) -> None:
    """Each is `Features` or an `Extractor`."""
    if features.dim != bank.dim:
        raise UserError(
            f"{features.name} has features of width {features.dim}, but the bank {bank.name} of {bank.dim}. "
            "Extract both with one backbone."
        )
    ours, theirs = (source.origin.get("weights") for source in (features, bank))
    if ours and theirs and ours != theirs:
        raise UserError(
            f"{features.name} and the bank {bank.name} come from different backbones "
            f"({features.origin['backbone']} {ours} and {bank.origin['backbone']} {theirs}). "
            "Extract both with one."
        )


def _bank(method: Method, features: Features, bank: Features | None) -> Float[Array, "base dim"]:
    if not method.transform.part.needs_bank:
        return sharding.replicate(np.zeros((0, features.dim), np.float32))
    if bank is None:
        raise no_bank(method)
    check_bank(features, bank)
    return _on_device(bank, pooled=True, flat=True)


def _on_device(features: Features, pooled: bool, flat: bool = False) -> Array:
    """Methods that are compared share this copy, for as long as `features` lives."""
    pooled = pooled and features.vectors.shape[1] > 1
    copies, form = _copies.setdefault(features, {}), (pooled, flat, sharding.replicated())
    if form not in copies:
        vectors = np.asarray(jax.jit(pool_views)(features.vectors))[:, None] if pooled else features.vectors
        copies[form] = sharding.replicate(vectors[:, 0] if flat else vectors)
    return copies[form]


def _heavy(method: Method, bank: int) -> bool:
    return bank > 0 or method.classifier.name in ("head", "logistic")


def _chunk_sizes(method: Method, episodes: Episodes, shape: tuple[int, ...], bank: int) -> tuple[int, int]:
    """The episodes of one call, and how many of them a device works on at once."""
    floats, devices = episodes.indices[0].size * shape[1] * shape[2] + bank, len(sharding.devices())
    if sharding.on_accelerator():
        block = min(2**27 // floats, 250)
    elif _heavy(method, bank):
        block = min(2**26 // floats, 100)  # Long loops and large products want many episodes at once.
    else:
        block = 2**16 // floats  # The rest want to stay in the CPU's cache.
    each = -(-len(episodes) // devices)
    block = min(max(block, 1), each)
    return devices * block * max(min(250, each) // block, 1), block


@functools.cache
def _compiled(shot: int, block: int, replicated: Any) -> Callable[..., Array]:
    def predict(method: Method, seed: Array, vectors: Array, bank: Array, *chunk: Array) -> Array:
        def one(episode: tuple[Array, ...]) -> Array:
            indices, n = episode
            support, query = vectors[indices[:, :shot]], vectors[indices[:, shot:].ravel()]
            scores = method.scores(support, query, bank, jax.random.fold_in(jax.random.key(seed), n))
            return scores.argmax(-1).reshape(len(indices), -1).astype(jnp.int32)

        return jax.lax.map(one, chunk, batch_size=block if block > 1 else None)

    return jax.jit(sharding.on_each_device(predict, shared=4, split=2), out_shardings=replicated)
