"""Scans the folder of a data set once, so that every reader works from the same listing."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator

from etils import epath

from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.naming import are_containers, is_litter
from fsljax.data.pixels.images import SUFFIXES

Parts = tuple[str, ...]  # The components of a path from the root.
# Files of these types are common beside images, so they are not reported as having an unknown suffix.
NOTES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".xmp", ".aae")


class Tree(dict[Parts, list[str]]):
    """Maps every folder under a root to the names of the images directly in that folder."""

    def __init__(self, root: epath.Path) -> None:
        self.root = root
        self.outer: Parts = ()  # The folders between the one that the user gave and `root`, with `root`.
        self.others: list[str] = []  # The paths from the root of the files that are not images.
        self.rejected: dict[str, str] = {}  # For each of `others` that was opened but not used, the reason.

    @classmethod
    def of_images(cls, root: epath.Path, paths: Iterable[str]) -> "Tree":
        """Builds a tree from the paths of images, without looking at the disk."""
        tree = cls(root)
        for path in paths:
            *folder, file = path.split("/")
            tree.setdefault(tuple(folder), []).append(file)
        return tree

    def subfolders(self, folder: Parts = ()) -> list[str]:
        """Returns the sorted names of the folders directly in `folder`."""
        return sorted(parts[-1] for parts in self if parts and parts[:-1] == folder)

    def others_in(self, folder: Parts = ()) -> list[str]:
        """Returns the names of the files directly in `folder` that are not images."""
        wanted, paths = "/".join(folder), (path.rpartition("/") for path in self.others)
        return [name for parent, _, name in paths if parent == wanted]

    def images(self) -> list[str]:
        """Returns the path from the root of every image."""
        return ["/".join((*parts, file)) for parts in sorted(self) for file in self[parts]]

    def below(self, root: epath.Path) -> "Tree":
        """Returns the part of the tree that lies under `root`."""
        if root == self.root:
            return self
        top, tree = root.parts[len(self.root.parts) :], Tree(root)
        tree.update({parts[len(top) :]: files for parts, files in self.items() if parts[: len(top)] == top})
        tree.outer = (*self.outer, *top)
        prefix = "/".join((*top, ""))
        tree.others = [file.removeprefix(prefix) for file in self.others if file.startswith(prefix)]
        return tree

    def without(self, folders: Collection[Parts]) -> "Tree":
        """Returns a tree of the images that do not lie under any of `folders`."""
        tree = Tree(self.root)
        tree.outer = self.outer
        tree.update(self)
        for top in folders:
            for parts in [parts for parts in tree if parts[: len(top)] == top]:
                del tree[parts]
        return tree

    @property
    def given_name(self) -> str:
        """The name of the folder that the user gave, which is `root` or a folder above it."""
        return self.root.parts[-1 - len(self.outer)]

    def names_classes(self) -> bool:
        """Returns whether the images lie in several folders whose names could be classes.

        Generic names such as `images` or `train` do not count.
        """
        filled = [parts for parts, files in self.items() if files]
        names_by_level = [set(level) for level in itertools.zip_longest(*filled)]
        varying = [names for names in names_by_level if len(names) > 1]
        return not are_containers(set().union(*varying) - {None})


def scan(root: epath.Path) -> Tree:
    """Lists all files under `root`."""
    tree = Tree(root)
    for parts, files in _walk(str(root), (), ()):
        tree[parts] = [file for file in files if file.lower().endswith(SUFFIXES)]
        tree.others += ["/".join((*parts, file)) for file in files if not file.lower().endswith(SUFFIXES)]
    return tree


def entries(folder: epath.PathLike) -> tuple[list[str], list[str]]:
    """Returns the sorted names of a folder's subfolders and of its files, without hidden or system ones."""
    if storage.in_bucket(folder):
        folders, files = storage.entries(folder)
    else:
        _, folders, files = next(os.walk(folder, onerror=_refuse))
    return sorted(f for f in folders if not is_litter(f)), sorted(f for f in files if not is_litter(f))


def _walk(folder: str, parts: Parts, entered: Collection[str]) -> Iterator[tuple[Parts, list[str]]]:
    """Yields each folder with its files. Symbolic links are followed, unless they lead to a folder above.

    The paths are strings, because making an `epath.Path` takes longer than listing a small folder.
    """
    real = os.path.join(os.path.realpath(folder), "")
    if any(above.startswith(real) for above in entered):
        return
    folders, files = entries(folder)
    yield parts, files
    for name in folders:
        yield from _walk(f"{folder.rstrip('/')}/{name}", (*parts, name), (*entered, real))


def _refuse(error: OSError) -> None:
    raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error
