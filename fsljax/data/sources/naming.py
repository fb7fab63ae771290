"""What people call their splits, and what operating systems leave lying about."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from etils import epath

from fsljax.core.errors import UserError
from fsljax.data.dataset import SPLITS

Id = TypeVar("Id", bound=Hashable)

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}
_SPLIT_WORDS = _SPLIT_NAMES | {"trainval": "train", "dev": "val"}
_SPLIT_WORDS |= dict.fromkeys(("eval", "evaluation", "holdout"), "test")
_CONTAINERS = {  # Words for a folder that holds images of every class.
    *("images", "image", "imgs", "img", "jpegimages", "jpg", "jpeg", "png", "photos", "pictures", "files"),
    *("data", "dataset", "set", "part", "all", "masks", "annotations", "trimaps", "segmentations"),
}
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


def split_named(name: str) -> str | None:
    return _SPLIT_NAMES.get(re.sub(r"^meta[-_ ]?", "", name.strip().lower()))


def split_in(name: str) -> str | None:
    """The one split that a longer name mentions, such as `training_set` or `segTest`."""
    found = {
        _SPLIT_WORDS.get(re.sub(r"(set|data|list|labels|classes)$", "", word)) for word in _words(name)
    } - {None}
    return found.pop() if len(found) == 1 else None


def are_containers(names: Collection[str]) -> bool:
    """Whether these folders' names, like `images` or `test_data`, say nothing of a class."""
    numbered = [split for name in set(names) if re.search(r"\d", name) and (split := split_in(name))]
    if len(set(numbered)) < len(numbered):  # `novel_1` and `novel_2` are classes, `train2017` is not.
        return False
    words = [word for name in names for word in _words(name) or [name]]
    return all(word in _CONTAINERS or split_in(word) for word in words)


def kept_apart(names: Mapping[Id, str]) -> dict[Id, str]:
    """Labels that share a name, as ImageNet's two cranes do, get their own id after it."""
    uses = Counter(names.values())
    return {label: f"{name} ({label})" if uses[name] > 1 else name for label, name in names.items()}


def grouping(labels: Iterable[Hashable]) -> tuple[int, ...]:
    """Equal for labellings that differ only in what they call the classes."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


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


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
