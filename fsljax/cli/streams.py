"""Reopens standard output and error so that they accept any file name and survive a closed pipe."""

import io
import os
import sys
from typing import Any, TextIO


class _Outlet(io.FileIO):
    """A stream that drops output once its reader has gone, so that the command still writes its files."""

    def __init__(self, descriptor: int, log: bool):
        super().__init__(descriptor, "w", closefd=False)
        self.log = log  # Whether this is standard error.
        self.terminal = self.isatty()
        self.lost = False  # Whether all further output is dropped.

    def write(self, content: Any) -> int:
        try:
            if not self.lost:
                return super().write(content)
        except OSError as error:
            self.lost = not self.log  # A log on a full disk resumes when there is room again.
            if not (self.log or self.terminal or isinstance(error, BrokenPipeError)):
                raise
        return len(content)


def harden() -> None:
    """Reopens standard output and error as `_Outlet`s in UTF-8, unless the caller has replaced them."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout, log=False)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr, log=True)


def _reopened(stream: TextIO | None, log: bool) -> TextIO:
    if stream:
        stream.flush()
    outlet = _Outlet(stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY), log)
    # In a table, a file's name keeps its bytes even where they are not UTF-8.
    errors = "backslashreplace" if log else "surrogateescape"
    return io.TextIOWrapper(io.BufferedWriter(outlet), "utf-8", errors, line_buffering=True)
