"""Lets compiled programs outlive the process."""

import contextlib
from typing import Any

import jax
from etils import epath
from jax.experimental.compilation_cache import compilation_cache

from fsljax.core import storage


def keep_in(folder: epath.PathLike, most_bytes: int | None = None) -> contextlib.ExitStack:
    """Until the process ends, or the result is left as a context."""
    options: dict[str, Any] = {
        "jax_compilation_cache_dir": str(storage.locate(folder)),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    if most_bytes:
        options["jax_compilation_cache_max_size"] = most_bytes
    if storage.in_bucket(folder):  # Or XLA is given a folder in it for autotuning, and cannot open it.
        options["jax_persistent_cache_enable_xla_caches"] = "none"
    undo = contextlib.ExitStack()
    undo.callback(compilation_cache.reset_cache)
    for name, value in options.items():
        undo.callback(jax.config.update, name, jax.config.values[name])
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX looks at these options only once.
    return undo
