"""Reads data sets with a folder for each class, optionally under `train/val/test`."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data import unlabelled
from fsljax.data.boxes import BOXES_FILE
from fsljax.data.dataset import SPLITS, WHOLE, Dataset, ImageSet
from fsljax.data.layout import Layout
from fsljax.data.naming import are_containers, by_split, split_in, split_named
from fsljax.data.pixels.images import SUFFIXES
from fsljax.data.sources import nesting
from fsljax.data.tree import NOTES, Parts, Tree, entries, scan

logger = logging.getLogger(__name__)


def list_images(folder: epath.PathLike) -> list[str]:
    """Returns the sorted paths of all images under a folder. Each begins with `folder` as it was given."""
    if not storage.is_dir(folder):
        raise UserError(f"There is no folder {folder}.")
    tree = scan(storage.locate(folder))
    if ignored := [file for file in tree.others if not file.lower().endswith(NOTES)]:
        logger.warning("Ignoring files in %s that have no image suffix: %s.", tree.root, abbreviate(ignored))
    return [os.path.join(folder, name) for name in tree.images()]


def read(tree: Tree, layout: Layout) -> Dataset:
    """Reads class folders, with their splits if they lie in folders that are named after splits."""
    top: Parts = ()
    while not (splits := _split_folders(tree, top)):
        # A single folder around all the classes, such as `images`, is not part of their names.
        if not (inner := _lone_folder(tree, top)):
            return Dataset(str(tree.root), "class folders", {WHOLE: classes_under(tree, top, layout)})
        top = inner
    sets = {split: classes_under(tree, splits[split], layout) for split in SPLITS if split in splits}
    return Dataset(str(tree.root), "class folders in splits", sets)


def classes_under(tree: Tree, top: Parts, layout: Layout) -> ImageSet:
    """Returns the images under the folder `top`, labelled by their class folders.

    A class is named by its path from `top`, or by the levels of that path that `layout` selects. Images in
    subfolders of a class folder belong to that class.
    """
    root, depth = tree.root, _class_depth(tree, top)
    if depth is None:
        raise UserError(f"{root.joinpath(*top)} has images but no class folders. Give each class a folder.")
    below = {parts: files for parts, files in sorted(tree.items()) if parts[: len(top)] == top}
    paths = [parts[len(top) : depth] for parts, files in below.items() if files and len(parts) >= depth]
    levels = layout.levels or _levels(sorted(set(paths)), root.joinpath(*top), layout)
    depth = len(top) + max(levels)
    # `filled` holds the folders with images anywhere below them, and `parents` holds their parent folders.
    filled = {parts[:end] for parts, files in below.items() if files for end in range(len(parts) + 1)}
    parents = {top} | {parts[:-1] for parts in filled}
    classes = {  # A folder that has no subfolders is named by as many of the levels as it reaches.
        parts: "/".join(parts[len(top) + level - 1] for level in levels if len(top) + level <= len(parts))
        for parts, files in below.items()
        if files and (len(parts) >= depth or (parts not in parents and 1 in levels))
    }
    if not classes:
        raise UserError(
            f"{root.joinpath(*top)} has no images {max(levels)} folders deep. Lower --class-level."
        )
    inner = Counter(parts[:-1] for parts in filled if len(parts) == depth + 1 and not below[parts[:-1]])
    merged = [parts for parts in sorted(inner) if inner[parts] > 1]
    if merged and not (layout.levels or layout.top_folders):
        message = (
            f"In {root}, {abbreviate(['/'.join(parts) for parts in merged])} would be one class each, "
            "yet hold only folders. "
            f"If those are the classes, give --class-level {max(levels) + 1}, and if not, "
            f"--class-level {','.join(map(str, levels))}."
        )
        if any(are_containers(parts[-1:]) for parts in merged):
            layout.raise_if_ambiguous(message)
        logger.warning("%s", message)
    if empty := ["/".join(p) for p in below if len(p) <= depth and p not in filled and p[:-1] in filled]:
        logger.warning("Ignoring class folders in %s that hold no images: %s.", root, abbreviate(empty))
    if loose := ["/".join((*parts, f)) for parts in below if parts not in classes for f in below[parts]]:
        logger.warning("Ignoring images in %s that are in no class folder: %s.", root, abbreviate(loose))
    if placeholders := unlabelled.among(set(classes.values()), layout):
        count = sum(len(below[parts]) for parts, name in classes.items() if name in placeholders)
        classes = {parts: name for parts, name in classes.items() if name not in placeholders}
        if not classes:
            raise UserError(
                f"{root} holds only unlabelled images, in {abbreviate(sorted(placeholders))}. "
                "Give each class a folder. If that folder is a class, give --keep-unlabelled."
            )
        unlabelled.warn(count, placeholders, root)
    if layout.top_folders and not layout.levels:
        found = sorted(set(classes.values()))
        if nesting.is_known_class(tree, found, layout):
            classes = dict.fromkeys(classes, nesting.one_class_name(tree, layout))
            logger.info(
                "Taking all of %s for the known class %s.", root, nesting.one_class_name(tree, layout)
            )
        else:
            nesting.check_outer_folder(tree, found, levels[0], layout)
    names = ["/".join((*parts, file)) for parts in classes for file in below[parts]]
    return of_files(root, names, [classes[parts] for parts in classes for _ in below[parts]])


def read_as_one_class(tree: Tree, layout: Layout) -> Dataset:
    """Reads all the images as one class, which is named after the folder around them."""
    if not (names := tree.images()):
        raise UserError(f"Found no images in {tree.root}.")
    if nesting.enclosing_names(tree) and tree[()]:
        logger.warning(
            "Ignoring images in %s that are in no class folder: %s.", tree.root, abbreviate(tree[()])
        )
        names = [name for name in names if "/" in name]
    images = of_files(tree.root, names, [nesting.one_class_name(tree, layout)] * len(names))
    return Dataset(str(tree.root), "one class", {WHOLE: images})


def without_unlabelled(tree: Tree, layout: Layout) -> Tree:
    """Returns the tree without folders such as `no_label`, and says what was left out."""
    if not (left_out := unlabelled.folders(tree, layout)):
        return tree
    rest = tree.without(left_out)
    count = sum(map(len, tree.values())) - sum(map(len, rest.values()))
    unlabelled.warn(count, ["/".join(parts) for parts in left_out], tree.root)
    return rest


def nested_roots(root: epath.Path) -> Iterator[epath.Path]:
    """Yields `root`, then each of the single nested folders that unpacking an archive leaves inside it."""
    for _ in range(4):
        yield root
        inside, files = entries(root)
        if len(inside) != 1 or split_named(inside[0]) or BOXES_FILE in files:
            return
        root /= inside[0]
        if any(file.lower().endswith(SUFFIXES) for file in entries(root)[1]):
            return


def of_files(root: epath.Path, names: list[str], class_names: list[str]) -> ImageSet:
    """Builds an `ImageSet` from the files at the paths `names` under `root`."""
    prefix = str(root)
    return ImageSet.build(names, class_names, [os.path.join(prefix, name) for name in names])


def _class_depth(tree: Tree, top: Parts) -> int | None:
    """Returns the depth from the root at which most subfolders of `top` first hold images.

    That is usually one below `top`, but two for Omniglot's alphabets. It is None if no subfolder has images.
    """
    first: dict[str, int] = {}
    for parts in sorted(tree, key=len):
        if tree[parts] and len(parts) > len(top) and parts[: len(top)] == top:
            first.setdefault(parts[len(top)], len(parts))
    return Counter(first.values()).most_common(1)[0][0] if first else None  # A tie goes to the shallower.


def _levels(paths: Sequence[Parts], folder: epath.Path, layout: Layout) -> list[int]:
    """Returns the levels of nested folders that name the class, counted from 1.

    The class may be the outer folder (`wren/visit_2`), the inner one (`studio/wren`) or both (`Greek/alpha`).
    """
    depth, inner = len(paths[0]), [path[-1] for path in paths]
    if depth > 1 and set(inner) == {"images"}:  # Tiny ImageNet's CLASS/images/.
        return _levels([path[:-1] for path in paths], folder, layout)
    every = list(range(1, depth + 1))
    omniglot = all(re.fullmatch(r"character\d+", name) for name in inner)
    first = next((level for level in every if len({path[level - 1] for path in paths}) > 1), 1)
    if first == depth or (omniglot and not layout.top_folders):
        return [first] if layout.top_folders else every

    def choice(levels: Sequence[int]) -> str:
        classes = sorted({"/".join(path[level - 1] for level in levels) for path in paths})
        return (
            f"\n  --class-level {','.join(map(str, levels))} gives {len(classes):,}: {abbreviate(classes, 3)}"
        )

    choices = "".join(map(choice, [*([level] for level in every), every]))
    recurring = len(set(inner)) < 0.75 * len(inner) and not _numbered(inner)
    if recurring and (not layout.top_folders or _numbered([path[first - 1] for path in paths])):
        layout.raise_if_ambiguous(
            f"The folders in {folder} hold subfolders of the same names. Which are the classes?{choices}"
        )
    taken = "each top folder" if layout.top_folders else "each inner folder"
    logger.warning("%s has folders within folders, and %s is taken for a class.%s", folder, taken, choices)
    return [first] if layout.top_folders else every


def _numbered(names: Sequence[str]) -> bool:
    """Returns whether the names differ only in their digits."""
    return len({re.sub(r"\d+", "", name) for name in names}) == 1


def _lone_folder(tree: Tree, top: Parts) -> Parts | None:
    """Returns the only subfolder of `top`, if it has no images of its own but has some further down."""
    inside = [parts for parts in tree if parts and parts[:-1] == top]
    return inside[0] if len(inside) == 1 and not tree[inside[0]] and _class_depth(tree, inside[0]) else None


def _split_folders(tree: Tree, top: Parts) -> dict[str, Parts]:
    """Returns the folder of each split directly under `top`. The result is empty if there are no splits."""

    def holds_classes(name: str) -> bool:
        # The name alone does not make a folder a split: CIFAR-100 has a class called "train".
        folder = (*top, name)
        inside = sum(len(files) for parts, files in tree.items() if parts[: len(folder)] == folder)
        return inside > 2 * len(tree[folder])

    root, inside = tree.root, sorted(parts[-1] for parts in tree if parts and parts[:-1] == top)
    named = [name for name in inside if split_named(name)]
    splits = by_split({name: name for name in named if holds_classes(name)}, root)
    if not splits and len(named) == len(inside) > 1:
        raise UserError(f"In {root}, {abbreviate(named)} hold no class folders. Give each class a folder.")
    # `training_set` beside `test_set` is a split. `train_station` among many other folders is a class.
    others = [name for name in inside if split_in(name) not in (None, *splits)] if len(inside) <= 6 else []
    loose = {split_in(name) or "": name for name in others if holds_classes(name)}
    if len({split_in(name) for name in others}) == len(others) >= max(2, len(inside) / 2) - len(splits):
        splits |= loose
    if splits and (others := [name for name in inside if name not in splits.values()]):
        logger.warning(
            "Ignoring folders in %s that are not splits of class folders: %s.", root, abbreviate(others)
        )
    folders = {split: (*top, name) for split, name in splits.items()}
    for split, folder in folders.items():  # Unpacking train.zip into train/ leaves train/train/.
        if (inner := _lone_folder(tree, folder)) and split_in(inner[-1]) == split:
            folders[split] = inner
    return folders
