"""Makes Ctrl-C, SIGTERM and SIGHUP end the process promptly, and without leaving partial files.

On its own, Python handles Ctrl-C only between bytecodes, and waits for every thread before it exits. The
other two signals would end it with no clean-up at all.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from fsljax.core import system

_KILLED_BY = 128  # By convention, a process that a signal ends has this status plus the signal's number.
STATUS = _KILLED_BY + signal.SIGINT
_GRACE_SECONDS = 1  # The time that the main thread gets to clean up, if it can.
_SHOW_CURSOR = b"\x1b[?25h\n"  # A progress bar hides it.


@contextlib.contextmanager
def promptly() -> Iterator[None]:
    """Within this context, those signals end the process within a second.

    Writes are atomic, so no file is damaged. Work that can save its progress takes SIGTERM and SIGHUP over,
    with `preemption.watch`.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reading, writing = socket.socketpair()  # Windows cannot use a pipe for wake-ups.
    writing.setblocking(False)
    received = 0

    def interrupt(number: int, _: object) -> None:
        nonlocal received
        if received:  # The first signal is still being handled.
            return
        received = number
        # An event loop, such as Orbax's, may have replaced the wake-up socket, so tell `_watch` directly.
        writing.send(bytes([number]))
        raise KeyboardInterrupt

    threading.Thread(target=_watch, args=(reading, interrupt), daemon=True).start()
    previous_socket = signal.set_wakeup_fd(writing.fileno())
    previous_handlers = {
        number: signal.signal(number, interrupt)
        for number in (signal.SIGINT, signal.SIGTERM, *system.HANGUP_SIGNALS)
        # A script's background job ignores SIGINT, and `nohup` SIGHUP. None is a handler from outside Python.
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        # A normal exit would crash, by shutting XLA down while another thread is still compiling.
        if received:
            leave_now(_KILLED_BY + received)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_socket)
        writing.close()


def leave_now(status: int) -> NoReturn:
    """Ends the process from any thread, whatever the others are doing."""
    try:
        if os.isatty(2):
            with contextlib.suppress(OSError):
                os.write(2, _SHOW_CURSOR)
        if storage := sys.modules.get("fsljax.core.storage"):  # Importing it now could take too long.
            storage.discard_unfinished()
    finally:
        os._exit(status)


def _watch(reading: socket.socket, ours: Callable[[int, object], None]) -> None:
    """Reads signal numbers from the wake-up socket, and ends the process shortly after one that is ours."""
    with reading:
        while byte := reading.recv(1):
            number = byte[0]
            if number == signal.SIGINT or signal.getsignal(number) is ours:
                time.sleep(_GRACE_SECONDS)
                leave_now(_KILLED_BY + number)
