"""Turns on JAX's persistent compilation cache, so that later processes can reuse compiled programs."""

import contextlib
import os
import pathlib
import tempfile
from typing import Any

import filelock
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
        # The limit of an earlier folder must not carry over. For JAX, -1 means none.
        "jax_compilation_cache_max_size": most_bytes
        or int(os.getenv("JAX_COMPILATION_CACHE_MAX_SIZE", "-1")),
    }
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


def prepare_bounded(folder: pathlib.Path, most_bytes: int) -> int | None:
    """Readies a local cache that should stay below `most_bytes`, and returns the limit to give `keep_in`.

    JAX's own eviction fails on every write in two cases. One is an entry whose write was interrupted, so such
    entries are removed here. The other is a user or group without a name, as under `docker run --user`. JAX
    then gets no limit, and the cache is instead emptied here once it is too large.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lockfile", timeout=10):  # JAX holds this lock while it writes.
        entries = list(folder.glob("*-cache"))
        jax_can_evict = _owner_has_a_name(folder)
        if jax_can_evict:
            # JAX writes the time of an entry's last use only once the entry is whole.
            timed = {file.name.removesuffix("-atime") for file in folder.glob("*-atime")}
            unwanted = [entry for entry in entries if entry.name.removesuffix("-cache") not in timed]
        else:
            unwanted = entries if sum(entry.stat().st_size for entry in entries) > most_bytes else []
        for entry in unwanted:
            entry.unlink(missing_ok=True)
    return most_bytes if jax_can_evict else None


def _owner_has_a_name(folder: pathlib.Path) -> bool:
    """Returns whether epath's `stat`, which JAX uses and which looks up names, works on a new file there."""
    with tempfile.NamedTemporaryFile(dir=folder) as new:
        try:
            epath.Path(new.name).stat()
        except KeyError:
            return False
    return True
