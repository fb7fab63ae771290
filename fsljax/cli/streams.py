"""Standard output and error that take any name, and whose reader may leave."""

import io
import os
import sys
from typing import Any, TextIO


class _Outlet(io.FileIO):
    """Drops what nobody is there to read, so that the work goes on and its files get written."""

    def __init__(self, descriptor: int, log: bool):
        super().__init__(descriptor, "w", closefd=False)
        self.log, self.terminal, self.lost = log, self.isatty(), False

    def write(self, content: Any) -> int:
        try:
            if not self.lost:
                return super().write(content)
        except OSError as error:
            self.lost = not self.log  # A log on a full disk goes on when there is room again.
            if not (self.log or self.terminal or isinstance(error, BrokenPipeError)):
                raise
        return len(content)


def harden() -> None:
    """Leaves alone a stream that the caller has replaced."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout, log=False)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr, log=True)


def unread() -> bool:
    """Whether the reader of standard output has left, as `head` does."""
    return getattr(getattr(getattr(sys.stdout, "buffer", None), "raw", None), "lost", False)


def _reopened(stream: TextIO | None, log: bool) -> TextIO:
    if stream:
        stream.flush()
    outlet = _Outlet(stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY), log)
    # In a table, a file's name keeps its bytes even where they are not UTF-8.
    errors = "backslashreplace" if log else "surrogateescape"
    return io.TextIOWrapper(io.BufferedWriter(outlet), "utf-8", errors, line_buffering=True)
