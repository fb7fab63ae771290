"""Finds the images and class folders that a list names, wherever they lie under the root."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fsljax.core.errors import UserError
from fsljax.core.text import path_key
from fsljax.data.naming import split_in, split_named
from fsljax.data.pixels.images import SUFFIXES
from fsljax.data.tree import Parts, Tree


class ListedFile(NamedTuple):
    """One row of a list of images or of class folders."""

    target: str  # The path of an image or of a class's folder, as written.
    label: str
    where: str  # File and line, for messages.
    split: str | None = None
    folder: Parts = ()  # The folder that holds the list.


class Finder:
    """Matches the paths in a list to the files under a root.

    Lists often hold paths from another machine, or bare file names, so only the end of a path has to match.
    """

    def __init__(self, tree: Tree) -> None:
        self.root, self.tree = tree.root, tree
        self._inside: dict[Parts, list[Parts]] = defaultdict(list)  # Folders with images, by ancestor.
        self._named: dict[str, list[Parts]] = defaultdict(list)
        for folder in sorted(folder for folder, files in self.tree.items() if files):
            for end in range(1, len(folder) + 1):
                self._inside[folder[:end]].append(folder)
        for folder in self._inside:
            self._named[path_key(folder[-1])].append(folder)

    def has_class(self, target: str) -> bool:
        """Returns whether a folder with images below it is named like the last part of `target`."""
        return _parts(target)[-1] in self._named

    def has_image(self, target: str) -> bool:
        """Returns whether an image matches the file name of `target`, and its last folder if it has one."""
        return "/".join(_parts(target)[-2:]) in self._endings

    @functools.cached_property
    def _endings(self) -> set[str]:
        return {
            ending
            for folder, files in self.tree.items()
            for parent in [path_key(folder[-1] if folder else self.root.name)]
            for file in files
            for name in _spellings(file)
            for ending in (name, f"{parent}/{name}")
        }

    def class_images(self, entry: ListedFile) -> list[str]:
        """Returns the paths from the root of all images under the class folder that `entry` names."""
        parts = _parts(entry.target)
        folder = _best(self._named.get(parts[-1], []), parts, entry)
        inside = [] if folder is None else self._inside[folder]
        return ["/".join((*below, file)) for below in inside for file in self.tree[below]]

    def images(self, entries: Sequence[ListedFile]) -> list[str | None]:
        """Returns the path from the root of each entry's image, or None for an image that is not found.

        An image that exists only outside the root is returned by its absolute path.
        """
        wanted = [_parts(entry.target) for entry in entries]
        names, labels = {parts[-1] for parts in wanted}, {path_key(entry.label) for entry in entries}
        index: dict[Parts, list[Parts]] = defaultdict(list)  # By folder and name, and by name alone.
        for folder, files in self.tree.items():
            parent = path_key(folder[-1] if folder else self.root.name)
            for file in files:
                for name in names.intersection(_spellings(file)):
                    index[parent, name].append((*folder, file))
                    if not folder or parent not in labels:  # Another class's 1.jpg is no substitute.
                        index[name,].append((*folder, file))

        @functools.cache
        def namesakes(key: Parts) -> _Namesakes:
            return _Namesakes(index[key])

        found: list[str | None] = []
        for entry, parts in zip(entries, wanted, strict=True):
            in_class = (path_key(entry.label), *parts)
            key = in_class if len(parts) == 1 and in_class in index else parts[-2:]
            candidates = index.get(key, [])
            if len(candidates) > 1:
                candidates = namesakes(key).nearest(parts, entry)
            if best := _best(candidates, parts, entry):
                found.append("/".join(best))
            else:
                elsewhere = os.path.isabs(entry.target) and os.path.isfile(entry.target)
                found.append(entry.target if elsewhere else None)
        return found if any(found) else self._by_rank(entries)

    def about_lookalike(self, target: str) -> str:
        """Returns a sentence about an image that nearly matches `target`, or an empty string.

        A near match differs only in folder, suffix, letter case or the leading zeros that spreadsheets drop.
        """

        def key(path: str) -> str:
            name = _parts(path)[-1]
            return (name.rpartition(".")[0] if is_image(name) else name).casefold().lstrip("0")

        wanted = key(target)
        near = next((image for image in self.tree.images() if key(image) == wanted), None)
        rule = "its name must match exactly, and so must its folder's if the list gives one"
        return f" There is {near}, but {rule}." if near else ""

    def _by_rank(self, entries: Sequence[ListedFile]) -> list[str | None]:
        """Resolves the file names in Ravi and Larochelle's miniImageNet lists against an ImageNet tree.

        Such a name ends in the image's rank among its class's ILSVRC files, counted from 1, and not in its
        id.
        """
        ranked: dict[str, dict[int, str]] = {}
        found: list[str | None] = []
        for entry in entries:
            if not (match := re.fullmatch(r"(n\d{8})(\d{8})\.jpg", entry.target)):
                return [None] * len(entries)
            wnid, rank = match[1], int(match[2])
            if wnid not in ranked:
                files = self.class_images(entry._replace(target=wnid))
                ids = {int(id[1]): file for file in files if (id := re.search(rf"{wnid}_(\d+)\.\w+$", file))}
                ranked[wnid] = {place: ids[id] for place, id in enumerate(sorted(ids), start=1)}
            found.append(ranked[wnid].get(rank))
        return found


def is_image(name: str) -> bool:
    """Returns whether a name has an image suffix."""
    return name.lower().endswith(SUFFIXES)


def _spellings(file: str) -> tuple[str, str]:
    """Returns a file's name with and without its suffix, since a list may leave the suffix out."""
    return (name := path_key(file)), name.rpartition(".")[0]


class _Namesakes:
    """Files of the same name, indexed so that choosing one stays quick when there are thousands."""

    def __init__(self, files: Sequence[Parts]) -> None:
        self._files = files
        self._by_folder: dict[Parts, list[Parts]] = defaultdict(list)
        for file in files:
            self._by_folder[file[:-1]].append(file)

    @functools.cached_property
    def _by_ending(self) -> dict[tuple[str | None, Parts], list[Parts]]:
        """The files by a split that one of their folders names (None for any), and by their last folders."""
        found = defaultdict(list)
        for file in self._files:
            folders = tuple(map(path_key, file[:-1]))
            for split in {None, *map(split_in, file[:-1])}:
                for start in range(len(folders) + 1):
                    found[split, folders[start:]].append(file)
        return found

    def nearest(self, wanted: Parts, entry: ListedFile) -> list[Parts]:
        """Narrows the files down, since each split or clip may have its own 1.jpg.

        Files beside the list are preferred, then files in a folder of the entry's split, and then those whose
        folders have the longest ending in common with `wanted`.
        """
        if beside := self._by_folder.get((*entry.folder, *wanted[:-1])):
            return beside
        has_split = (entry.split, ()) in self._by_ending and not any(map(split_in, wanted[:-2]))
        keys = ((entry.split if has_split else None, wanted[start:-1]) for start in range(len(wanted)))
        return next(self._by_ending[key] for key in keys if key in self._by_ending)


def _parts(target: str) -> Parts:
    return tuple(path_key(target).strip("/").split("/"))


def _best(candidates: Sequence[Parts], wanted: Parts, entry: ListedFile) -> Parts | None:
    """Returns the candidate whose path has the longest ending in common with `wanted`.

    Ties go to a path under `train`, because benchmarks are drawn from ImageNet's training set. They then go
    to a path under `images`, because CUB's masks mirror that folder. A remaining tie is an error.
    """
    if len(candidates) < 2:
        return candidates[0] if candidates else None

    def merit(parts: Parts) -> tuple[int, bool, bool]:
        ending = tuple(map(path_key, parts))
        shared = sum(ending[-length:] == wanted[-length:] for length in range(1, len(wanted) + 1))
        return shared, "train" in map(split_named, parts[:-1]), "images" in parts[:-1]

    first, second = sorted(candidates, key=merit, reverse=True)[:2]
    if merit(first) == merit(second):
        both = f"{'/'.join(first)} or {'/'.join(second)}"
        raise UserError(f"{entry.where}: {entry.target} could be {both}. Keep one, or list the full path.")
    return first
