"""Reads each image's class from its file name, as in Oxford Pets' `Maine_Coon_12.jpg`."""

import logging
import re
import shlex

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate, path_key
from fsljax.data.dataset import SPLITS, WHOLE, Dataset
from fsljax.data.labels import ignored_files
from fsljax.data.layout import Layout
from fsljax.data.naming import grouping, split_in
from fsljax.data.sources.folders import of_files
from fsljax.data.tree import Tree

logger = logging.getLogger(__name__)

_USUAL_PATTERNS = (
    r"^(.+?)[-_ .(]+\d+\)?$",  # The text before a separator and a final number.
    r"^(\D+)\d+$",  # The text directly before a final number.
    r"^([^-_ .]+)[-_ .]",  # The first word.
    r"^\d+[-_ .]+(.+)$",  # The text after a leading number.
    r"([^-_ .]+)$",  # The last word.
)


def read(tree: Tree, layout: Layout) -> Dataset:
    """Labels each image with the first group of the class pattern. Split folders give the splits."""
    pattern = layout.class_pattern
    classes = _classes(tree.images(), pattern)
    if not classes:
        example = "".join(f", such as {_subject(name, pattern)!r}" for name in tree.images()[:1])
        raise UserError(
            f"--class-pattern {shlex.quote(pattern)} fits no image's name in {tree.root}{example}."
        )
    if left := [name for name in tree.images() if name not in classes]:
        logger.warning(
            "Ignoring images in %s that --class-pattern does not fit: %s.", tree.root, abbreviate(left)
        )
    ignored_files.warn(tree)
    folders = {folder: _split(folder) for folder in {name.rpartition("/")[0] for name in classes}}
    if WHOLE in folders.values() or len(set(folders.values())) == 1:
        folders = dict.fromkeys(folders, WHOLE)
    splits = {}
    for split in (*SPLITS, WHOLE):
        if names := [name for name in classes if folders[name.rpartition("/")[0]] == split]:
            splits[split] = of_files(tree.root, names, [classes[name] for name in names])
    return Dataset(str(tree.root), "classes in file names", splits)


def suggestions(tree: Tree) -> list[str]:
    """Returns a sentence of advice for each usual pattern that gives plausible classes.

    A pattern is plausible if it matches at least half the images and gives at least two classes, with two or
    more images a class on average.
    """
    names = tree.images()
    found: dict[str, list[str]] = {}
    for pattern in _USUAL_PATTERNS:
        classes = _classes(names, pattern)
        labels = [classes.get(name, "") for name in names]
        sensible = len(classes) >= len(names) / 2 and 2 <= len(set(classes.values())) <= len(classes) / 2
        if sensible and grouping(labels) not in map(grouping, found.values()):
            found[pattern] = labels
    named = {pattern: sorted(set(labels) - {""}) for pattern, labels in found.items()}
    worded = {pattern: classes for pattern, classes in named.items() if not "".join(classes).isdecimal()}
    return [
        f"If the file names hold the class, --class-pattern {shlex.quote(pattern)} gives "
        f"{len(classes):,} classes: {abbreviate(classes)}."
        for pattern, classes in (worded or named).items()
    ]


def _classes(names: list[str], pattern: str) -> dict[str, str]:
    matches = {name: re.search(pattern, _subject(name, pattern)) for name in names}
    return {name: label for name, match in matches.items() if match and (label := (match[1] or "").strip())}


def _subject(name: str, pattern: str) -> str:
    """Returns the text that the pattern is matched against, which never includes the suffix.

    It is the file's name, or the path from the root if the pattern contains a slash.
    """
    path = path_key(name).rpartition(".")[0]
    return path if "/" in pattern else path.rpartition("/")[2]


def _split(folder: str) -> str:
    return next(filter(None, map(split_in, folder.split("/"))), WHOLE)
