"""A progress bar on standard error; plain lines now and then where that is not a terminal."""

import contextlib
import datetime
import logging
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

logger = logging.getLogger(__name__)
console = rich.console.Console(stderr=True)

_LINE_SECONDS = 20


@contextlib.contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(count, note="")`. Silent unless fsljax logs at the INFO level."""
    columns = "{task.description}", rich.progress.BarColumn(), "{task.fields[status]}"
    drawn = console.is_terminal and logger.isEnabledFor(logging.INFO)
    bar = rich.progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total, completed=done, status="")
    first: tuple[float, int] | None = None  # The rate leaves out the first unit of work, which compiles.
    written = time.monotonic()

    def advance(count: int, note: str = "") -> None:
        nonlocal done, first, written
        now, done = time.monotonic(), done + count
        first = first or (now, done)
        status = f"{done:,}/{total:,} {unit}"
        if done > first[1] and now > first[0]:
            rate = (done - first[1]) / (now - first[0])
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
