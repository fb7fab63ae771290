"""Sorts photos into a folder for each class, as hard links or else as copies.

A hidden record lists the files that sorting has made, so that a later run can bring them up to date. Only a
listed file is ever removed, and only if it is identical to a photo that is being sorted elsewhere.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from etils import epath

from fsljax.classifier.findings import Prediction
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.core.text import abbreviate, path_key
from fsljax.data import tree, unlabelled
from fsljax.data.naming import is_litter

logger = logging.getLogger(__name__)

_RECORD = ".fsljax-sorted.json"
_FORBIDDEN = r'[/\\\0-\x1f<>:"|?*]|[. ]$' if os.name == "nt" else r"[/\\\0-\x1f]"
_LONGEST_FOLDER = 200  # In bytes. File systems allow 255.


@dataclasses.dataclass(frozen=True)
class SortedCounts:
    """The numbers of files that `sort_into` has dealt with."""

    folder: str
    placed: int
    unchanged: int
    removed: int  # From the folder of an earlier answer.
    left: int  # Photos that the user has moved to another of the folders.

    def __str__(self) -> str:
        text = f"Sorted into {self.folder}: {self.placed:,} placed, {self.unchanged:,} already there"
        if self.removed:
            text += f", {self.removed:,} taken out of their earlier folders"
        if self.left:
            text += f", {self.left:,} left where you moved them"
        return text + "."


def check_destination(
    folder: epath.PathLike, sources: Iterable[epath.PathLike] = (), support: epath.PathLike | None = None
) -> None:
    """Raises UserError unless the photos in the files or folders `sources` can be sorted into `folder`.

    It may be the folder of the `support` only if sorting has made that, so that it holds guesses already.
    """
    if not os.fspath(folder) or any(map(storage.in_bucket, [folder, *sources])):
        raise UserError("Photos can be sorted only from and into folders on a disk.")
    root = _real(folder)
    existing = next(place for place in (root, *root.parents) if place.exists())
    if not existing.is_dir():
        raise UserError(f"Cannot sort into {folder}, since {existing} is a file. Choose another name.")
    if not os.access(existing, os.W_OK):
        raise UserError(f"Cannot sort into {folder}, since {existing} is read-only. Choose another folder.")
    for source in sources:
        if _real(source).is_relative_to(root):
            raise UserError(f"Cannot sort into {folder}, since it holds {source}. Choose a new folder.")
    if support and _real(support) == root and not (root / _RECORD).exists():
        raise UserError(
            f"Cannot sort into {folder}, since the guesses would be mixed with its examples. "
            "Choose a new folder."
        )


def without_sorted(paths: Iterable[str], top: epath.PathLike) -> list[str]:
    """Returns the paths of images under the folder `top`, without those in sorted folders inside it."""

    @functools.cache
    def is_sorted(folder: str) -> bool:
        if len(folder) <= len(os.fspath(top)):
            return False
        return storage.exists(os.path.join(folder, _RECORD)) or is_sorted(os.path.dirname(folder))

    return [path for path in paths if not is_sorted(os.path.dirname(path))]


def sort_into(folder: epath.PathLike, predictions: Iterable[Prediction]) -> SortedCounts:
    """Puts the photo of each prediction into `folder/CLASS`, or into `folder/unknown` if it has no label.

    The originals stay where they are. Photos that are unreadable, or have gone since, are left out.
    """
    answers = {answer.path: answer.label for answer in predictions if answer.status != "unreadable"}
    check_destination(folder, answers)
    if gone := [source for source in answers if not _real(source).is_file()]:
        logger.warning("Leaving out photos that are no longer there: %s.", abbreviate(gone))
    for source in gone:
        del answers[source]
    root = _real(folder)
    with storage.locked(root / _RECORD), storage.translated("sort photos into", folder):
        recorded = dict(storage.read_json(root / _RECORD)["files"]) if (root / _RECORD).exists() else {}
        folders = _folder_names(root, set(answers.values()))
        digest = _digester()
        digests = {}
        with progress("Sorting", len(answers), "photos") as advance:
            for source in answers:
                digests[source] = digest(_real(source))
                advance(1)
        moved = _moved_by_user(root, recorded, digest)
        wanted = {source: folders[label] for source, label in answers.items() if digests[source] not in moved}
        places = _places(root, wanted, digest)
        elsewhere = {digests[source] for source in places} - {None}
        stale = {
            place
            for place in recorded.keys() - places.values()
            if _real(root / place).is_relative_to(root) and digest(root / place) in elsewhere
        }
        # These go first, since on a disk that ignores letter case one may be the very file that is wanted.
        for place in stale:
            (root / place).unlink(missing_ok=True)
            del recorded[place]
        for emptied in {(root / place).parent for place in stale}:
            if set(os.listdir(emptied)) <= {unlabelled.MARKER}:
                (emptied / unlabelled.MARKER).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # It is a link to a folder.
                    emptied.rmdir()

        new = {place: source for source, place in places.items() if not (root / place).exists()}
        # New files are recorded before they are made, so that an interrupted run leaves none unlisted.
        recorded |= {place: digests[source] for place, source in new.items()}
        storage.write_json(root / _RECORD, {"kind": "sorted", "files": recorded})
        if folders[None] in wanted.values():
            (root / folders[None]).mkdir(exist_ok=True)
            (root / folders[None] / unlabelled.MARKER).touch()
        for place, source in new.items():
            _link_or_copy(_real(source), root / place)
        files = {p: known for p, known in recorded.items() if (root / p).exists() or known in moved}
        storage.write_json(root / _RECORD, {"kind": "sorted", "files": files})
    return SortedCounts(
        folder=os.fspath(folder),
        placed=len(new),
        unchanged=len(places) - len(new),
        removed=len(stale),
        left=len(answers) - len(places),
    )


def _real(path: epath.PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _digester() -> Callable[[Path], str | None]:
    """Returns a function that hashes a file, or gives None for anything else. It reads linked files once."""
    known: dict[object, str] = {}

    def digest(file: Path) -> str | None:
        if not file.is_file():
            return None
        status = file.stat()
        identity = (status.st_dev, status.st_ino) if status.st_ino else file  # Some disks number no file.
        if identity not in known:
            with file.open("rb") as stream:
                known[identity] = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
        return known[identity]

    return digest


def _folder_names(root: Path, labels: set[str | None]) -> dict[str | None, str]:
    """Returns a visible folder's name for each label. They differ even where a disk ignores letter case.

    A class that is called "unknown" never shares a folder with the photos of no class, of any run.
    """

    def suits(name: str, label: str | None) -> bool:
        if (root / name / unlabelled.MARKER).exists():
            return label is None
        return label is not None or not any((root / name).glob("*"))

    names: dict[str | None, str] = {}
    taken: set[str] = set()
    for label in [*sorted(label for label in labels if label is not None), None]:
        plain = re.sub(_FORBIDDEN, "_", unlabelled.UNKNOWN if label is None else label)
        while len(os.fsencode(plain)) > _LONGEST_FOLDER:
            plain = plain[:-1]
        plain = f"_{plain}" if is_litter(plain) else plain
        free = (name for name in _numbered(plain, "") if _folded(name) not in taken)
        names[label] = next(name for name in free if suits(name, label))
        taken.add(_folded(names[label]))
    if renamed := [f"{label} as {name}" for label, name in names.items() if label not in (None, name)]:
        logger.warning(
            "Some classes cannot give a folder their name, and appear so: %s.", abbreviate(renamed)
        )
    return names


def _numbered(stem: str, suffix: str) -> Iterator[str]:
    yield stem + suffix
    for number in itertools.count(2):
        yield f"{stem} ({number}){suffix}"


def _folded(name: str) -> str:
    return path_key(name).casefold()


def _moved_by_user(
    root: Path, recorded: dict[str, str | None], digest: Callable[[Path], str | None]
) -> set[str | None]:
    """Returns the digests of the sorted photos that have left their place for another one under `root`."""
    gone = {known for place, known in recorded.items() if digest(root / place) != known}
    if not gone:
        return set()
    others = (place for place in tree.scan(epath.Path(root)).images() if place not in recorded)
    return gone & {digest(root / place) for place in others}


def _places(root: Path, folders: dict[str, str], digest: Callable[[Path], str | None]) -> dict[str, str]:
    """Returns a path from `root` for each source, which is free or already holds the same photo."""
    namesakes = defaultdict[str, list[str]](list)  # By the place that they would all like to have.
    for source, folder in folders.items():
        namesakes[f"{folder}/{os.path.basename(source)}"].append(source)
    places: dict[str, str] = {}
    taken: set[str] = set()
    for first_choice, sources in namesakes.items():
        choices = (p for p in _numbered(*os.path.splitext(first_choice)) if _folded(p) not in taken)
        for source, place in _assign(root, sources, choices, digest):
            places[source] = place
            taken.add(_folded(place))
    return places


def _assign(
    root: Path, sources: Sequence[str], choices: Iterator[str], digest: Callable[[Path], str | None]
) -> Iterator[tuple[str, str]]:
    """Pairs sources of one name with the choices that already hold them, and the rest with free choices."""
    waiting = defaultdict[str | None, list[str]](list)
    for source in reversed(sources):
        waiting[digest(_real(source))].append(source)
    free: list[str] = []
    unplaced = dict.fromkeys(sources)
    while len(free) < len(unplaced):
        place = next(choices)
        if not os.path.lexists(root / place):
            free.append(place)
        elif (root / place).is_file() and (same := waiting[digest(root / place)]):
            del unplaced[same[-1]]
            yield same.pop(), place
    yield from zip(unplaced, free, strict=False)


def _link_or_copy(source: Path, target: Path) -> None:
    """Makes a hard link, which takes no space and, unlike a symbolic one, outlives the original."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # The target is on another disk, or on one that has no links.
        with storage.writing_by_name(target) as partial:
            shutil.copy2(source, partial)
