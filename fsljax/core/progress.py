"""Shows progress on standard error: a bar on a terminal, and an occasional log line elsewhere."""

import contextlib
import datetime
import logging
import threading
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

logger = logging.getLogger(__name__)
console = rich.console.Console(stderr=True)

_LINE_SECONDS = 20


def unwatched(count: int) -> None:
    """Ignores a report of progress. It is the default wherever a function takes `advance`."""


@contextlib.contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields a function `advance(count, note="")` that reports `count` more units of finished work.

    Several threads may call it. Nothing is shown unless fsljax logs at the INFO level.
    """
    columns = "{task.description}", rich.progress.BarColumn(), "{task.fields[status]}"
    drawn = console.is_terminal and logger.isEnabledFor(logging.INFO)
    bar = rich.progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total, completed=done, status="")
    # The time and count at the first call. The rate is measured from there, to leave out compilation.
    first: tuple[float, int] | None = None
    written = time.monotonic()
    lock = threading.Lock()

    def advance(count: int, note: str = "") -> None:
        with lock:
            show(count, note)

    def show(count: int, note: str) -> None:
        nonlocal done, first, written
        now = time.monotonic()
        done = done + count
        first = first or (now, done)
        status = f"{done:,}/{total:,} {unit}"
        first_time, first_done = first
        if done > first_done and now > first_time:
            rate = (done - first_done) / (now - first_time)
            status += f", {rate:,.1f}/s, {datetime.timedelta(seconds=round((total - done) / rate))} left"
        bar.update(task, completed=done, status=f"{status}  {note}")
        if not drawn and now - written > _LINE_SECONDS:
            written = now
            logger.info("%s: %s  %s", title, status, note)

    def draw(action: Callable[[], None]) -> None:
        if drawn:
            with contextlib.suppress(OSError):  # A terminal that has closed must not end the work.
                action()

    draw(bar.start)
    try:
        yield advance
    finally:
        draw(bar.stop)
