"""The errors that the command line shows without a traceback."""

import difflib
import errno
import re
from collections.abc import Collection


class UserError(ValueError):
    """A mistake in a file or a setting. The message names the mistake and the remedy."""


class StorageError(UserError):
    """A disk or a bucket refused a request or did not answer. The file itself may be intact."""


class DamagedFile(UserError):
    """A file could be read, but its content is not what was written."""


class InUse(UserError):
    """Another process is writing the same file or folder."""


class OutOfMemory(UserError, MemoryError):
    """There was too little memory for some work. The files that it was reading may be intact."""


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` reports that the host or a device ran out of memory.

    Only Python's own allocator raises MemoryError. XLA and the image codecs say so in their message.
    """
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return bool(re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory|std::bad_alloc", str(error)))


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    """Raises UserError, suggesting the closest match, unless `value` is one of `choices`."""
    if value not in choices:
        close = difflib.get_close_matches(value, list(choices), n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")
