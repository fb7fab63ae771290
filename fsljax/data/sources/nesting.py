"""Decides whether a folder around all of a support's folders is a class, or only holds the classes.

`more/lark/day` and `download/pets/cat` have the same shape, so the names and the purpose must settle it.
"""

import itertools
import logging
import re
from collections.abc import Sequence

from fsljax.core.text import abbreviate
from fsljax.data.layout import Layout
from fsljax.data.naming import are_containers, words_in
from fsljax.data.tree import Tree

logger = logging.getLogger(__name__)

_AROUND_CLASSES = {"archive", "classes", "export", "labeled", "labelled", "sorted", "support"}
# Words for when or how a photo was taken. Folders with such names usually divide the photos of one class.
_CONDITIONS = {
    *("day", "night", "morning", "evening", "spring", "summer", "autumn", "winter", "indoor", "outdoor"),
    *("front", "back", "rear", "side", "left", "right", "top", "bottom", "near", "far", "view", "angle"),
    *("batch", "visit", "session", "clip", "video", "take", "cam", "camera", "phone", "site", "old", "new"),
}


def enclosing_names(tree: Tree) -> list[str]:
    """Returns the names of the folders that enclose all the images, outermost first, without generic ones.

    Images that lie loose in the folder that the user gave do not count.
    """
    paths = [(*tree.outer, *parts) for parts, files in tree.items() if files]
    named = [[name for name in path if not _is_generic(name)] for path in paths if path]
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*named, strict=False))
    return [level[0] for level in shared]


def one_class_name(tree: Tree) -> str:
    """Returns the name that the images get if they are all one class."""
    return next(iter(enclosing_names(tree)), tree.given_name)


def check_outer_folder(tree: Tree, classes: Sequence[str], level: int, layout: Layout) -> None:
    """Stops or warns if `classes`, which are the folders at `level`, may be the parts of a single class.

    It stops if they would be added to a classifier, or if their names describe conditions such as day and
    night. Classes that the classifier already has need no question.
    """
    known = set(layout.known_classes or ())
    outer = one_class_name(tree)
    if outer in classes or (outer not in known and 2 * len(known.intersection(classes)) >= len(classes)):
        return
    adding, conditions = layout.known_classes is not None, all(map(_is_condition, classes))
    # Unpacking pets.zip into pets/ leaves pets/pets/, which is no sign of a class.
    enclosed = outer != tree.given_name
    readings = (
        f"\n  --class-level 0 gives 1: {outer}"
        f"\n  --class-level {level} gives {len(classes):,}: {abbreviate(classes, 3)}"
    )
    if outer in known or (enclosed and (adding or conditions)) or (adding and conditions):
        layout.raise_if_ambiguous(
            f"In {tree.root}, is {outer} one class, or are the folders inside it the classes?{readings}"
        )
    elif enclosed:
        logger.warning(
            "Taking the folders inside %s for the classes, and not %s itself.%s", outer, outer, readings
        )


def _is_generic(name: str) -> bool:
    return are_containers([name]) or name.lower() in _AROUND_CLASSES


def _is_condition(name: str) -> bool:
    """Returns whether a folder's name is a date, or consists of words such as `night` and `cam_2`."""
    words = words_in(name)
    if not words:
        return bool(re.match(r"(19|20)\d\d([-_. ]?\d\d|$)", name))
    return all(word in _CONDITIONS or word.removesuffix("s") in _CONDITIONS for word in words)
