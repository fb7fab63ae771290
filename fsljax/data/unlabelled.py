"""Leaves out the images that a folder's name or a label marks as not labelled yet."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection

from fsljax.core import storage
from fsljax.core.text import abbreviate
from fsljax.data.layout import Layout
from fsljax.data.naming import are_containers, words_in
from fsljax.data.tree import Parts, Tree

logger = logging.getLogger(__name__)

# CVAT writes `no_label` and FiftyOne `_unlabeled`. `unknown` and `other` are often classes, so they stay.
_NAMES = re.compile(
    r"(no(labels?|tags?|class|annotations?)"
    r"|(un|non|not|notyet|tobe)(labell?ed|sorted|tagged|classified|annotated|categori[sz]ed)"
    r"|(to|needs)(label|labels|labell?ing|sort|tag|classify|annotate))"
    r"(yet)?(images?|photos?|pictures?|data|set)?"
)
UNKNOWN = "unknown"  # The folder into which fsljax sorts the photos that have no class.
MARKER = ".no-class"  # A hidden file that tells that folder from a class of the same name.
_NOT_LETTERS = re.compile(r"[^\w/]|[\d_]")


def among(names: Collection[str], layout: Layout) -> set[str]:
    """Returns those of the names of classes or folders that mean "not labelled"."""
    if layout.keep_unlabelled or layout.original_rules:
        return set()
    found = {
        name for name in names if any(map(_NAMES.fullmatch, _NOT_LETTERS.sub("", name.lower()).split("/")))
    }
    # Beside `torn_label`, the name `no_label` is a class: the photos are of things that carry labels.
    if found and any("label" in words_in(name) for name in names if name not in found):
        return {name for name in found if "label" not in words_in(name)}
    return found


def folders(tree: Tree, layout: Layout) -> list[Parts]:
    """Returns the folders of unlabelled images that lie beside the classes, and not inside one."""
    subfolders: dict[Parts, set[str]] = defaultdict(set)  # Only those with images somewhere below them.
    for parts in (parts for parts, files in tree.items() if files):
        for depth, name in enumerate(parts):
            subfolders[parts[:depth]].add(name)
    found: list[Parts] = []
    parents: list[Parts] = [()]
    while parents:
        parent = parents.pop()
        inside = sorted(subfolders[parent])
        # A folder that is alone is the one around the whole data set, whatever it is called.
        marked = among(inside, layout) if len(inside) > 1 or tree.get(parent) else set()
        marked |= {name for name in inside if _was_sorted_aside(tree, (*parent, name), layout)}
        found += [(*parent, name) for name in sorted(marked)]
        rest = [name for name in inside if name not in marked]
        around_classes = [name for name in rest if are_containers([name])]
        if len(rest) == 1 and not tree.get((*parent, rest[0])):
            around_classes = rest
        parents += [(*parent, name) for name in around_classes]
    return found


def _was_sorted_aside(tree: Tree, folder: Parts, layout: Layout) -> bool:
    if layout.keep_unlabelled or layout.original_rules or not folder[-1].startswith(UNKNOWN):
        return False
    return storage.exists(tree.root.joinpath(*folder, MARKER))


def warn(count: int, names: Collection[str], where: object) -> None:
    """Says that `count` images of these folders or labels were left out, and how to keep them."""
    logger.warning(
        "Leaving out the %s images of %s in %s, since that name means unlabelled. "
        "If it is a class, give --keep-unlabelled.",
        f"{count:,}",
        abbreviate(sorted(names)),
        where,
    )
