"""The errors that the command line shows without a traceback."""

import difflib
from collections.abc import Collection


class UserError(ValueError):
    """A mistake in a file or a setting. The message names the mistake and the remedy."""


class StorageError(UserError):
    """A disk or a bucket refused a request or did not answer. The file itself may be intact."""


class DamagedFile(UserError):
    """A file could be read, but its content is not what was written."""


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    """Raises UserError, suggesting the closest match, unless `value` is one of `choices`."""
    if value not in choices:
        close = difflib.get_close_matches(value, list(choices), n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")
