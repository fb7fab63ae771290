"""The class in each file's name, as in Oxford Pets' `Maine_Coon_12.jpg`."""

import logging
import re
import shlex

from fsljax.core.errors import UserError
from fsljax.data.dataset import SPLITS, WHOLE, Dataset
from fsljax.data.sources import unused
from fsljax.data.sources.folders import Tree, of_files
from fsljax.data.sources.naming import grouping, some, split_in
from fsljax.data.tables import path_key

logger = logging.getLogger(__name__)

# Before a last number, with or without a gap; the first word; after a first number; the last word.
_USUAL = (r"^(.+?)[-_ .(]+\d+\)?$", r"^(\D+)\d+$", r"^([^-_ .]+)[-_ .]", r"^\d+[-_ .]+(.+)$", r"([^-_ .]+)$")


def read(tree: Tree, pattern: str) -> Dataset:
    classes = _classes(tree.images(), pattern)
    if not classes:
        example = "".join(f", such as {_subject(name, pattern)!r}" for name in tree.images()[:1])
        raise UserError(
            f"--class-pattern {shlex.quote(pattern)} fits no image's name in {tree.root}{example}."
        )
    if left := [name for name in tree.images() if name not in classes]:
        logger.warning("Ignoring images in %s that --class-pattern does not fit: %s.", tree.root, some(left))
    unused.warn(tree)
    folders = {folder: _split(folder) for folder in {name.rpartition("/")[0] for name in classes}}
    if WHOLE in folders.values() or len(set(folders.values())) == 1:
        folders = dict.fromkeys(folders, WHOLE)
    splits = {}
    for split in (*SPLITS, WHOLE):
        if names := [name for name in classes if folders[name.rpartition("/")[0]] == split]:
            splits[split] = of_files(tree.root, names, [classes[name] for name in names])
    return Dataset(str(tree.root), "classes in file names", splits)


def suggestions(tree: Tree) -> list[str]:
    """The usual patterns that would sort most of these images into classes of several."""
    names = tree.images()
    found: dict[str, list[str]] = {}
    for pattern in _USUAL:
        classes = _classes(names, pattern)
        labels = [classes.get(name, "") for name in names]
        sensible = len(classes) >= len(names) / 2 and 2 <= len(set(classes.values())) <= len(classes) / 2
        if sensible and grouping(labels) not in map(grouping, found.values()):
            found[pattern] = labels
    named = {pattern: sorted(set(labels) - {""}) for pattern, labels in found.items()}
    worded = {pattern: classes for pattern, classes in named.items() if not "".join(classes).isdecimal()}
    return [
        f"If the file names hold the class, --class-pattern {shlex.quote(pattern)} gives "
        f"{len(classes):,} classes: {some(classes)}."
        for pattern, classes in (worded or named).items()
    ]


def _classes(names: list[str], pattern: str) -> dict[str, str]:
    matches = {name: re.search(pattern, _subject(name, pattern)) for name in names}
    return {name: label for name, match in matches.items() if match and (label := (match[1] or "").strip())}


def _subject(name: str, pattern: str) -> str:
    """The file's name less its suffix, or its path from the root if the pattern has a slash."""
    path = path_key(name).rpartition(".")[0]
    return path if "/" in pattern else path.rpartition("/")[2]


def _split(folder: str) -> str:
    return next(filter(None, map(split_in, folder.split("/"))), WHOLE)
