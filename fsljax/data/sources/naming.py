"""What people call their splits, and what operating systems leave lying about."""

import re
from collections.abc import Mapping, Sequence

from etils import epath

from fsljax.core.errors import UserError
from fsljax.data.dataset import SPLITS

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(re.sub(r"^meta[-_ ]?", "", name.strip().lower()))


def by_split(stems: Mapping[str, str], root: epath.Path) -> dict[str, str]:
    """Given the part of each entry's name that may be a split's, the entry for each split."""
    found: dict[str, str] = {}
    for entry, stem in sorted(stems.items()):
        if (split := split_named(stem)) and found.setdefault(split, entry) != entry:
            raise UserError(f"In {root}, both {found[split]} and {entry} are the {split} split. Keep one.")
    return {split: found[split] for split in SPLITS if split in found}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def some(names: Sequence[str], shown: int = 5) -> str:
    """A list short enough for a message."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown:,} more" if len(names) > shown else "")
