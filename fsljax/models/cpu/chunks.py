"""Loops over a batch in chunks of a few images, whose intermediate results stay in the CPU's cache."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fsljax.models.cpu.products import from_bits, to_bits

CHUNK_PIXELS = 4096


def map_chunks(function: Callable[..., Any], *maps: Array, pixels: int = CHUNK_PIXELS) -> Any:
    """Applies `function` to each chunk of the maps, and joins its results into whole batches."""

    def one(chunk: Sequence[Array]) -> Any:
        return jax.tree.map(to_bits, function(*map(from_bits, chunk)))

    results = jax.lax.map(one, _split(maps, pixels))
    return jax.tree.map(lambda y: from_bits(y).reshape(-1, *y.shape[2:]), results)


def sum_chunks(function: Callable[..., Any], *maps: Array, pixels: int = CHUNK_PIXELS) -> Any:
    """Adds up what `function` returns for each chunk of the maps."""
    chunks = _split(maps, pixels)
    one = jax.jit(lambda chunk: function(*map(from_bits, chunk)))  # So that it is traced once, not twice.
    shapes = jax.eval_shape(one, [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in chunks])

    def add(total: Any, chunk: Sequence[Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, one(chunk)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), chunks)[0]


def _split(maps: Sequence[Array], pixels: int) -> list[Array]:
    """Makes equal chunks of at most this many pixels, or else of single images."""
    batch, height, width, _ = maps[0].shape
    most = max(pixels // (height * width), 1)
    size = max(n for n in range(1, most + 1) if batch % n == 0)
    return [to_bits(x).reshape(-1, size, *x.shape[1:]) for x in maps]
