"""JAX's cache of compiled programs must still take new entries after `prepare_bounded`."""

import os
import pwd
from unittest import mock

import jax
from jax._src.lru_cache import LRUCache

from fsljax.core import compiled, storage
from fsljax.pipeline.rehearsal.sampled_evaluation import size_on_disk


def opened(folder):
    return LRUCache(str(folder), max_size=compiled.prepare_bounded(folder, 100) or -1)


def test_an_entry_whose_write_was_interrupted_is_dropped(tmp_path):
    opened(tmp_path).put("whole", b"program")
    (tmp_path / "cut-cache").write_bytes(b"prog")
    cache = opened(tmp_path)
    cache.put("new", b"program")
    assert [cache.get(key) for key in ("whole", "cut", "new")] == [b"program", None, b"program"]


def test_a_user_without_a_name_has_a_cache_that_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    for key in "abc":
        opened(tmp_path).put(key, bytes(40))
    assert size_on_disk(storage.locate(tmp_path)) == 120
    opened(tmp_path)
    assert os.listdir(tmp_path) == [".lockfile"]


def test_a_runs_own_cache_does_not_inherit_the_limit(tmp_path):
    with compiled.keep_in(tmp_path / "default", 100), compiled.keep_in(tmp_path / "own"):
        assert jax.config.jax_compilation_cache_max_size == -1
