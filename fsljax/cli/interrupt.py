"""Makes Ctrl-C prompt. Python acts on it only between bytecodes, and on leaving it waits for every thread."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

STATUS = 130
_GRACE_SECONDS = 1  # For the main thread to tidy up, if it can.
_SHOW_CURSOR = b"\x1b[?25h\n"  # A progress bar hides it.


@contextlib.contextmanager
def promptly() -> Iterator[None]:
    """After a Ctrl-C within, the process ends in a second. Stored files appear whole, so none is harmed."""
    ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN  # As in a script's background job.
    if ignored or threading.current_thread() is not threading.main_thread():
        yield
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    pressed = False

    def interrupt(number: int, _: object) -> None:
        nonlocal pressed
        if pressed:  # The first is still tidying up.
            return
        pressed = True
        os.write(writing, bytes([number]))  # An event loop, such as Orbax's, borrows the wake-up pipe.
        raise KeyboardInterrupt

    threading.Thread(target=_watch, args=(reading,), daemon=True).start()
    pipe, handler = signal.set_wakeup_fd(writing), signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        # An orderly exit would crash, by taking XLA apart under a compilation that goes on in another thread.
        if pressed:
            leave_now(STATUS)
        signal.signal(signal.SIGINT, handler)
        signal.set_wakeup_fd(pipe)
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
    with open(reading, "rb", buffering=0) as numbers:
        while number := numbers.read(1):
            if number[0] == signal.SIGINT:
                time.sleep(_GRACE_SECONDS)
                leave_now(STATUS)
