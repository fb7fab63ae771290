"""Turns SIGTERM into a stop at a point where nothing is lost."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterator

import jax
from jax.experimental import multihost_utils

_signalled = threading.Event()
_polls = itertools.count()


class Preempted(Exception):
    """The run stopped on request, with its work saved."""


@contextlib.contextmanager
def watch() -> Iterator[None]:
    # `jax.distributed` has its own handler, and only the main thread may set one.
    if jax.distributed.is_initialized() or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: _signalled.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        _signalled.clear()


def requested() -> bool:
    """Every host must ask at the same places. They all then get their first yes at the same one."""
    if jax.distributed.is_initialized():
        return multihost_utils.reached_preemption_sync_point(next(_polls))
    return _signalled.is_set()


def stop_if_requested() -> None:
    if requested():
        raise Preempted
