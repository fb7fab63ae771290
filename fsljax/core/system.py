"""Names what Windows lacks, so that the rest of fsljax can work without it or refuse in one line."""

import signal
from typing import NoReturn

from fsljax.core.errors import UserError

# A closing terminal sends SIGHUP. Windows has no such signal, and this is then empty.
HANGUP_SIGNALS = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()


def refuse_on_windows(what: str, remedy: str = "") -> NoReturn:
    """Raises the error for a feature that needs something which Windows lacks."""
    raise UserError(f"{what} cannot be used on Windows. Use WSL{f', or {remedy}' if remedy else ''}.")
