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
    shared: list[str] | None = None
    for path in ((*tree.outer, *parts) for parts, files in tree.items() if files and (parts or tree.outer)):
        names = [name for name in path if not _is_generic(name)]
        pairs = zip(names if shared is None else shared, names, strict=False)
        shared = [name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        if not shared:
            break
    return shared or []


def one_class_name(tree: Tree, layout: Layout) -> str:
    """Returns the name that the images get if they are all one class. A known class's name is preferred."""
    names = enclosing_names(tree) or [tree.given_name]
    return next((name for name in names if name in (layout.known_classes or ())), names[0])


def is_known_class(tree: Tree, classes: Sequence[str], layout: Layout) -> bool:
    """Returns whether the classifier has a class named like the outer folder, and none of `classes`."""
    known = set(layout.known_classes or ())
    return one_class_name(tree, layout) in known and known.isdisjoint(classes)


def check_outer_folder(tree: Tree, classes: Sequence[str], level: int, layout: Layout) -> None:
    """Stops or warns if `classes`, which are the folders at `level`, may be the parts of a single class.

    It stops if they would be added to a classifier, or if their names describe conditions such as day and
    night. Classes that the classifier already has need no question.
    """
    known = set(layout.known_classes or ())
    outer = one_class_name(tree, layout)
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
