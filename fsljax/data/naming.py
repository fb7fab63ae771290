"""Recognises the usual names of splits, of generic folders, and of files that operating systems create."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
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
_WORD, _CAMEL_CASE_GAP = re.compile(r"[^\W\d_]+"), re.compile(r"(?<=[a-z])(?=[A-Z])")
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "icon\r"}


def split_named(name: str) -> str | None:
    """Returns the split that a whole name stands for, such as "test" for `novel`, or None."""
    return _SPLIT_NAMES.get(re.sub(r"^meta[-_ ]?", "", name.strip().lower()))


@functools.lru_cache(maxsize=1024)
def split_in(name: str) -> str | None:
    """Returns the split that a name such as `training_set` or `segTest` mentions, if it mentions just one."""
    found = {
        _SPLIT_WORDS.get(re.sub(r"(set|data|list|labels|classes)$", "", word)) for word in words_in(name)
    } - {None}
    return found.pop() if len(found) == 1 else None


def are_containers(names: Collection[str]) -> bool:
    """Returns whether all these folder names are generic, like `images` or `test_data`, and not classes."""
    if not all(word in _CONTAINERS or split_in(word) for name in names for word in words_in(name) or [name]):
        return False
    numbered = [split for name in set(names) if re.search(r"\d", name) and (split := split_in(name))]
    return len(set(numbered)) == len(numbered)  # `novel_1` and `novel_2` are classes, `train2017` is not.


def kept_apart(names: Mapping[Id, str]) -> dict[Id, str]:
    """Makes class names unique, by appending the id to any name that is shared, as ImageNet's `crane` is."""
    uses = Counter(names.values())
    return {label: f"{name} ({label})" if uses[name] > 1 else name for label, name in names.items()}


def grouping(labels: Iterable[Hashable]) -> tuple[int, ...]:
    """Numbers labels by first occurrence, so that labellings that differ only in class names are equal."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in labels)


def by_split(stems: Mapping[str, str], root: epath.Path) -> dict[str, str]:
    """Returns the file or folder of each split. Two for the same split are an error.

    `stems` maps each file or folder to the part of its name that may name a split.
    """
    found: dict[str, str] = {}
    for entry, stem in sorted(stems.items()):
        if (split := split_named(stem)) and found.setdefault(split, entry) != entry:
            raise UserError(f"In {root}, both {found[split]} and {entry} are the {split} split. Keep one.")
    return {split: found[split] for split in SPLITS if split in found}


def is_litter(name: str) -> bool:
    """Returns whether a file or folder is hidden or is one that an operating system creates."""
    return name.startswith(".") or name.lower() in _LITTER


def words_in(name: str) -> list[str]:
    """Returns the words of a name such as `noLabel_2` in lower case, without digits and punctuation."""
    return _WORD.findall(_CAMEL_CASE_GAP.sub(" ", name).lower())
