"""Runs one method over episodes of cached features, a chunk of episodes in each compiled call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from fsljax import sharding
from fsljax.data.episodes import Episodes
from fsljax.errors import UserError
from fsljax.evaluation.method import Method, pool_views
from fsljax.features.files import Features


def evaluate(
    method: Method, features: Features, episodes: Episodes, bank: Features | None = None, seed: int = 0
) -> Int[np.ndarray, "episode way query"]:
    """Each query's predicted class, as a row of its episode: [e, c, q] is right if it equals c."""
    base = _bank(method, features, bank)
    method = method.with_bank(len(base))
    vectors = _on_device(features, pooled=not method.classifier.part.per_crop)
    chunk = _chunk_size(method, episodes, vectors.shape, len(base))
    # The last chunk wraps round to the first episodes, so that all have one shape.
    numbers = np.arange(len(episodes) + -len(episodes) % chunk, dtype=np.int32).reshape(-1, chunk)
    numbers = numbers[:, sharding.host_rows(chunk)] % len(episodes)
    predict = _compiled(episodes.shot, sharding.replicated())
    constants = sharding.replicate((method, np.uint32(seed)))
    chunks = [predict(*constants, vectors, base, *sharding.shard((episodes.indices[n], n))) for n in numbers]
    return np.concatenate(jax.device_get(chunks))[: len(episodes)]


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
    vectors = features.vectors
    if pooled and vectors.shape[1] > 1:
        vectors = np.asarray(jax.jit(pool_views)(vectors))[:, None]
    return sharding.replicate(vectors[:, 0] if flat else vectors)


def _chunk_size(method: Method, episodes: Episodes, shape: tuple[int, ...], bank: int) -> int:
    floats = episodes.indices[0].size * shape[1] * shape[2]
    if sharding.on_accelerator():
        each = 2**27 // (floats + bank)
    elif bank or method.classifier.name in ("head", "logistic"):
        each = 2**26 // (floats + bank)  # Long loops and large products want many episodes at once.
    else:
        each = 2**21 // floats  # The rest want to stay in the CPU's cache.
    most = min(max(each, 1), 250) * len(sharding.devices())
    return sharding.round_up(-(-len(episodes) // -(-len(episodes) // most)))


@functools.cache
def _compiled(shot: int, replicated: Any) -> Callable[..., Array]:
    def predict(method: Method, seed: Array, vectors: Array, bank: Array, indices: Array, n: Array) -> Array:
        query = vectors[indices[:, shot:].ravel()]
        key = jax.random.fold_in(jax.random.key(seed), n)
        scores = method.scores(vectors[indices[:, :shot]], query, bank, key)
        return scores.argmax(-1).reshape(len(indices), -1).astype(jnp.int32)

    return jax.jit(jax.vmap(predict, (None, None, None, None, 0, 0)), out_shardings=replicated)
