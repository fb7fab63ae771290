"""Makes Ctrl-C end the process promptly.

On its own, Python handles the signal only between bytecodes, and waits for every thread before it exits.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

STATUS = 130
_GRACE_SECONDS = 1  # The time that the main thread gets to clean up, if it can.
_SHOW_CURSOR = b"\x1b[?25h\n"  # A progress bar hides it.


@contextlib.contextmanager
def promptly() -> Iterator[None]:
    """Within this context, Ctrl-C ends the process in a second. Writes are atomic, so no file is damaged."""
    ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN  # As in a script's background job.
    if ignored or threading.current_thread() is not threading.main_thread():
        yield
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    pressed = False

    def interrupt(number: int, _: object) -> None:
        nonlocal pressed
        if pressed:  # The first Ctrl-C is still being handled.
            return
        pressed = True
        # An event loop, such as Orbax's, may have replaced the wake-up pipe, so tell `_watch` directly.
        os.write(writing, bytes([number]))
        raise KeyboardInterrupt

    threading.Thread(target=_watch, args=(reading,), daemon=True).start()
    previous_pipe = signal.set_wakeup_fd(writing)
    previous_handler = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        # A normal exit would crash, by shutting XLA down while another thread is still compiling.
        if pressed:
            leave_now(STATUS)
        signal.signal(signal.SIGINT, previous_handler)
        signal.set_wakeup_fd(previous_pipe)
        os.close(writing)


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


def _watch(reading: int) -> None:
    """Reads signal numbers from the wake-up pipe, and ends the process shortly after a SIGINT."""
    with open(reading, "rb", buffering=0) as numbers:
        while number := numbers.read(1):
            if number[0] == signal.SIGINT:
                time.sleep(_GRACE_SECONDS)
                leave_now(STATUS)
