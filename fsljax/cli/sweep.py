"""Reads the `--sweep` flags of `fsljax run`, and lists the combinations of their values."""

import itertools
import math
import re
from collections.abc import Collection, Sequence

from fsljax.core.errors import UserError

CONFIG = "config"  # The key that sweeps over recipes. Every other key is a setting.
MAX_COMBINATIONS = 1000  # More than this is taken for a mistake.

# A value runs up to the next comma that is outside brackets and quotes.
_VALUE = re.compile(r"""(?:\([^()]*\)|\[[^][]*\]|"[^"]*"|'[^']*'|[^,])*""")


def combinations(flags: Sequence[str], fixed: Collection[str]) -> list[dict[str, str]]:
    """Returns every choice of one value for each flag's key. The last flag's value changes fastest.

    `fixed` holds the keys that other flags have set.
    """
    swept: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, text = (piece.strip() for piece in flag.partition("="))
        key = key.removeprefix("--").removeprefix("config.")
        if not (key and equals and text):
            raise UserError(
                f"--sweep needs a setting and its values, as in --sweep seed=0,1,2, not {flag!r}."
            )
        if key in swept:
            raise UserError(f"--sweep {key} is given twice. List all its values in one flag.")
        if key in fixed:
            raise UserError(f"{key} is swept, and also set by another flag. Leave one of them out.")
        if key in ("name", "preset"):
            raise UserError(f"{key} only labels a run. Write --sweep config=cosine:small,cosine:conv4.")
        if key.startswith("runtime."):
            raise UserError(f"{key} changes no result, so it cannot be swept. Set it with --config.{key}.")
        swept[key] = _values(text)
    if (count := math.prod(map(len, swept.values()))) > MAX_COMBINATIONS:
        raise UserError(f"The sweep has {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}.")
    return [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]


def _values(text: str) -> list[str]:
    """Splits `text` at its commas. Brackets keep a tuple together, and quotes keep any text together."""
    values, start = [], 0
    while start < len(text):
        match = _VALUE.match(text, start)
        assert match  # The pattern also matches empty text.
        value, start = match[0].strip(), match.end() + 1
        if re.fullmatch(r"""\"[^"]*"|'[^']*'""", value):
            value = value[1:-1]
        elif value.count("(") + value.count("[") != value.count(")") + value.count("]"):
            raise UserError(f"The brackets in --sweep's values {text!r} do not match. Write (8,16),(16,32).")
        values.append(value)
    return values
