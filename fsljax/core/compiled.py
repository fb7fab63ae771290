"""Turns on JAX's persistent compilation cache, so that later processes can reuse compiled programs."""

import contextlib
from typing import Any

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from fsljax.core import storage


def keep_in(folder: epath.PathLike, most_bytes: int | None = None) -> contextlib.ExitStack:
    """Caches compiled programs in `folder` from now on.

    Using the result in a `with` statement restores the previous options at the end of the block. Otherwise
    the cache stays on until the process ends.
    """
    options: dict[str, Any] = {
        "jax_compilation_cache_dir": str(storage.locate(folder)),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    if most_bytes:
        options["jax_compilation_cache_max_size"] = most_bytes
    # XLA would otherwise be given an autotuning folder in the bucket, which it cannot open.
    if storage.in_bucket(folder):
        options["jax_persistent_cache_enable_xla_caches"] = "none"
    undo = contextlib.ExitStack()
    undo.callback(compilation_cache.reset_cache)
    for name, value in options.items():
        undo.callback(jax.config.update, name, jax.config.values[name])
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads these options only when it sets up the cache.
    return undo
