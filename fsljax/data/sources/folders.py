"""A folder for each class, with or without `train/val/test` above."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator

from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import locate
from fsljax.data.dataset import SPLITS, WHOLE, Dataset, ImageSet
from fsljax.data.images import SUFFIXES
from fsljax.data.sources.naming import by_split, is_litter, some, split_named

logger = logging.getLogger(__name__)

Parts = tuple[str, ...]  # A path from the root.
Tree = dict[Parts, list[str]]  # Every folder, with the names of the images directly in it.
_NOTES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".xmp", ".aae")  # Expected beside images.


def list_images(folder: epath.PathLike) -> list[str]:
    """The paths of all images under a folder, sorted. Each begins with `folder` as it was given."""
    if not locate(folder).is_dir():
        raise UserError(f"There is no folder {folder}.")
    tree = scan(locate(folder), loose_files_matter=True)
    return [os.path.join(folder, *parts, file) for parts in sorted(tree) for file in tree[parts]]


def read(root: epath.Path) -> Dataset | None:
    tree = scan(root) if root.is_dir() else {}
    if not any(tree.values()):
        return None
    top: Parts = ()
    while not (splits := _split_folders(tree, top, root)):
        # A lone folder around the classes, such as `images`, is no part of their names.
        inside = [parts for parts in tree if parts and parts[:-1] == top]
        if len(inside) != 1 or tree[inside[0]] or _class_depth(tree, inside[0]) is None:
            return Dataset(str(root), "class folders", {WHOLE: classes_under(tree, top, root)})
        top = inside[0]
    sets = {split: classes_under(tree, splits[split], root) for split in SPLITS if split in splits}
    return Dataset(str(root), "class folders in splits", sets)


def scan(root: epath.Path, start: Parts = (), *, loose_files_matter: bool = False) -> Tree:
    tree, ignored = {}, []
    for parts, files in _walk(root.joinpath(*start), start, ()):
        tree[parts] = [file for file in files if file.lower().endswith(SUFFIXES)]
        if parts or loose_files_matter:
            ignored += ["/".join((*parts, f)) for f in files if not f.lower().endswith(SUFFIXES + _NOTES)]
    if ignored:
        logger.warning("Ignoring files in %s that have no image suffix: %s.", root, some(sorted(ignored)))
    return tree


def classes_under(tree: Tree, top: Parts, root: epath.Path) -> ImageSet:
    """A class is named by its path from `top`. Its subfolders belong to it."""
    depth = _class_depth(tree, top)
    if depth is None:
        raise UserError(f"{root.joinpath(*top)} has images but no class folders. Give each class a folder.")
    below = {parts: files for parts, files in sorted(tree.items()) if parts[: len(top)] == top}
    filled = {parts[:end] for parts, files in below.items() if files for end in range(len(parts) + 1)}
    groups = {top} | {parts[:-1] for parts in filled if len(top) < len(parts) <= depth}
    if empty := ["/".join(p) for p in below if len(p) <= depth and p not in filled and p[:-1] in filled]:
        logger.warning("Ignoring class folders in %s that hold no images: %s.", root, some(empty))
    if loose := ["/".join((*parts, file)) for parts in sorted(groups) for file in below[parts]]:
        logger.warning("Ignoring images in %s that are in no class folder: %s.", root, some(loose))

    classes = {parts: parts[len(top) : depth] for parts in below if below[parts] and parts not in groups}
    if depth > len(top) + 1 and all(name[-1] == "images" for name in classes.values()):
        classes = {parts: name[:-1] for parts, name in classes.items()}  # Tiny ImageNet's CLASS/images/.
    names = ["/".join((*parts, file)) for parts in classes for file in below[parts]]
    return of_files(root, names, ["/".join(classes[parts]) for parts in classes for _ in below[parts]])


def entries(folder: epath.Path) -> tuple[list[str], list[str]]:
    """The names of a folder's subfolders and of its files, sorted and without litter."""
    walk = folder.walk() if "://" in str(folder) else os.walk(folder, onerror=_refuse)
    _, folders, files = next(walk, (None, [], []))
    return sorted(f for f in folders if not is_litter(f)), sorted(f for f in files if not is_litter(f))


def of_files(root: epath.Path, names: list[str], class_names: list[str]) -> ImageSet:
    prefix = str(root)
    return ImageSet.build(names, class_names, [os.path.join(prefix, name) for name in names])


def _class_depth(tree: Tree, top: Parts) -> int | None:
    """The depth at which most of `top`'s subfolders first hold images: one more for Omniglot's alphabets."""
    first: dict[str, int] = {}
    for parts in sorted(tree, key=len):
        if tree[parts] and len(parts) > len(top) and parts[: len(top)] == top:
            first.setdefault(parts[len(top)], len(parts))
    return Counter(first.values()).most_common(1)[0][0] if first else None  # A tie goes to the shallower.


def _split_folders(tree: Tree, top: Parts, root: epath.Path) -> dict[str, Parts]:
    def holds_classes(folder: Parts) -> bool:  # CIFAR-100 has a class called "train".
        return sum(len(tree[parts]) for parts in tree if parts[: len(folder)] == folder) > 2 * len(
            tree[folder]
        )

    inside = sorted(parts[-1] for parts in tree if parts and parts[:-1] == top)
    named = [name for name in inside if split_named(name)]
    splits = by_split({name: name for name in named if holds_classes((*top, name))}, root)
    if not splits and len(named) == len(inside) > 1:
        raise UserError(f"In {root}, {some(named)} hold no class folders. Give each class a folder.")
    if splits and (others := [name for name in inside if name not in splits.values()]):
        logger.warning("Ignoring folders in %s that are not splits of class folders: %s.", root, some(others))
    return {split: (*top, name) for split, name in splits.items()}


def _walk(folder: epath.Path, parts: Parts, entered: Collection[str]) -> Iterator[tuple[Parts, list[str]]]:
    """Follows symbolic links, except those that lead back to a folder above."""
    real = os.path.join(os.path.realpath(folder), "")
    if any(above.startswith(real) for above in entered):
        return
    folders, files = entries(folder)
    yield parts, files
    for name in folders:
        yield from _walk(folder / name, (*parts, name), (*entered, real))


def _refuse(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error
