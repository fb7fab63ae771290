"""Turns SIGTERM and SIGHUP into a request to stop at the next point where no work is lost."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterator

import jax
from jax.experimental import multihost_utils

from fsljax.core import system

_signalled = threading.Event()
_polls = itertools.count()


class Preempted(Exception):
    """The run stopped on request, with its work saved."""


@contextlib.contextmanager
def watch() -> Iterator[None]:
    """Within this context, SIGTERM and SIGHUP make `requested` true instead of ending the process."""
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # Only the main thread may set a handler.
        # Distributed JAX has its own SIGTERM handler, which tells the other hosts.
        if not jax.distributed.is_initialized():
            handlers[signal.SIGTERM] = lambda *_: _signalled.set()
        # A closing terminal sends SIGHUP, and so does a shutdown, right after SIGTERM. Under `nohup` the
        # signal is ignored, because the user wants the run to continue.
        for hangup in system.HANGUP_SIGNALS:
            if signal.getsignal(hangup) is not signal.SIG_IGN:
                handlers[hangup] = lambda *_: signal.raise_signal(signal.SIGTERM)
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in reversed(previous.items()):
            signal.signal(number, handler)
        _signalled.clear()


def requested() -> bool:
    """Returns whether a signal has asked the run to stop.

    Every host must call this at the same points in the program. All hosts then first get True at the same
    point.
    """
    if jax.distributed.is_initialized():
        return multihost_utils.reached_preemption_sync_point(next(_polls))
    return _signalled.is_set()


def stop_if_requested() -> None:
    if requested():
        raise Preempted
