"""Prepares users' text, such as class names, for messages and as plain text in CSV and Markdown."""

import re
import unicodedata
from collections.abc import Sequence


def csv_text(cell: str) -> str:
    """Prefixes an apostrophe to a cell that a spreadsheet would otherwise run as a formula."""
    return "'" + cell if re.match(r"\s*[=+@-]|[\t\r]", cell) and not re.fullmatch(r"-\d+", cell) else cell


def markdown_text(text: str) -> str:
    """Escapes Markdown and joins lines. An underscore inside a word is not markup, so it is left alone."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def shot_name(shot: int | None) -> str:
    return f"{shot or 'variable'}-shot"


def abbreviate(names: Sequence[str], shown: int = 5) -> str:
    """Joins the first `shown` names for a message, and says how many more there are."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")


def path_key(name: str) -> str:
    """Normalises a path, so that it compares equal whether Windows, macOS or Linux wrote it."""
    if not name.isascii():
        # Bytes that the locale could not decode are read as UTF-8, so that the key is the same in any locale.
        name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
        name = unicodedata.normalize("NFC", name).replace("\xa0", " ")
    return name.replace("\\", "/").removeprefix("./")
