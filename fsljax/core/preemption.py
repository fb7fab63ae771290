"""Turns SIGTERM and SIGHUP into a stop at a point where nothing is lost."""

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
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other may set one.
        if not jax.distributed.is_initialized():  # It has its own, which tells the other hosts.
            handlers[signal.SIGTERM] = lambda *_: _signalled.set()
        # A closing terminal sends SIGHUP, and so does a shutdown, right after SIGTERM. `nohup` asks to go on.
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            handlers[signal.SIGHUP] = lambda *_: signal.raise_signal(signal.SIGTERM)
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in reversed(previous.items()):
            signal.signal(number, handler)
        _signalled.clear()


def requested() -> bool:
    """Every host must ask at the same places. They all then get their first yes at the same one."""
    if jax.distributed.is_initialized():
        return multihost_utils.reached_preemption_sync_point(next(_polls))
    return _signalled.is_set()


def stop_if_requested() -> None:
    if requested():
        raise Preempted
