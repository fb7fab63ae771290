"""Holds the labels and classes of a pile, and the history that undoes changes to them."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from fsljax.classifier.labelling.labels_file import LabelRow, LabelsFile, class_name
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate, path_key
from fsljax.data.labels.own_tables import NO_CLASS

logger = logging.getLogger(__name__)

# Each photo's label, or "" if it has none. A change makes a new array, so other threads need no lock.
PhotoLabels = Shaped[np.ndarray, " photo"]
_RowChanges = dict[str, tuple[LabelRow | None, LabelRow | None]]  # Each changed row, before and after.


class _Change(NamedTuple):
    description: str
    rows: _RowChanges
    classes: list[str]  # The classes before.
    is_outside: bool = False  # Whether another program made it.


class LabelBook:
    """The labels of a pile. Every change is saved before its method returns.

    Another program may save the file too. What it changes or removes can be undone, since a spreadsheet that
    was opened earlier saves the labels of that time.
    """

    def __init__(
        self, file: LabelsFile, pile: str, names: Sequence[str], given: Sequence[str], named: Sequence[str]
    ) -> None:
        """`names` are the paths from the folder `pile` of its photos.

        `given` holds the class that the support gives each of them, or "", and then those of its own photos.
        `named` are further classes that the classifier knows from the start.
        """
        self._file, self._pile, self._names = file, os.path.expanduser(pile), names
        self._given = np.array(given, object)
        self._photo_of = {path_key(name): photo for photo, name in enumerate(names)}
        self._photo_of |= {name: photo for photo, name in enumerate(names)}
        self._history: list[_Change] = []
        self._lock = threading.Lock()
        self.support_classes = sorted({*given, *named} - {""})
        self.classes = list(self.support_classes)  # In the order in which they were added.
        self._labels: PhotoLabels = self._given
        self._follow_file()
        if absent := [path for path in file.rows if self._find(path) is None]:
            logger.warning(
                "Some labelled photos are not in the pile, and keep their rows: %s.", abbreviate(absent)
            )

    def labels(self) -> PhotoLabels:
        """Returns the labels as the file has them now. The array is the same one until they change."""
        with self._lock:
            self._file.refresh()
            self._note_outside_changes()
            return self._labels

    @property
    def last_change(self) -> str | None:
        """Describes the change that `undo` would take back."""
        return next((change.description for change in self._history[-1:]), None)

    @property
    def last_change_is_outside(self) -> bool:
        return any(change.is_outside for change in self._history[-1:])

    def guesses_were_right(self) -> list[bool]:
        """Says for each photo that had a guess before it was labelled, in order, whether that was right."""
        return [row.guess == row.label for row in self._file.rows.values() if row.guess]

    def label(self, labels: Mapping[int, str | None], guesses: Mapping[int, str]) -> None:
        """Sets the photos' labels, or removes those that are None. `guesses` are kept with new labels."""
        with self._changing(f"labelling {_counted(len(labels), 'photo')}") as (rows, classes):
            spelt = {
                typed: self._spelt(typed, classes) for typed in set(labels.values()) if typed is not None
            }
            for photo, typed in labels.items():
                path = self._path_of.get(photo, self._names[photo])
                if typed is None:
                    rows.pop(path, None)
                else:
                    rows[path] = LabelRow(
                        spelt[typed], rows[path].guess if path in rows else guesses.get(photo, "")
                    )

    def add_class(self, name: str) -> None:
        with self._changing(f"adding the class {name}") as (_, classes):
            if (spelt := self._spelt(name, classes)) not in (*classes, NO_CLASS):
                classes.append(spelt)

    def rename_class(self, old: str, new: str) -> str:
        """Renames a class, or merges it into `new` if that exists, and returns the name as it is spelt."""
        with self._changing(f"renaming {old} to {new}") as (rows, classes):
            self._check_own(old)
            new = self._spelt(new, [name for name in classes if name != old])
            renamed = [new if name == old else name for name in classes]
            is_merged = new != old and new in (*classes, NO_CLASS)
            classes[:] = [name for name in classes if name != old] if is_merged else renamed
            for path, row in rows.items():
                rows[path] = LabelRow(*(new if name == old else name for name in row))
        return new

    def remove_class(self, name: str) -> None:
        """Removes a class, whose photos then have no label."""
        with self._changing(f"removing the class {name}") as (rows, classes):
            self._check_own(name)
            classes.remove(name)
            for path in [path for path, row in rows.items() if row.label == name]:
                del rows[path]

    def undo(self) -> list[int]:
        """Takes back the last change, and returns the photos whose labels it had set."""
        with self._lock:
            with self._file.editing() as rows:
                self._note_outside_changes()
                if not self._history:
                    raise UserError("There is nothing to undo.")
                change = self._history[-1]
                for path, (before, after) in change.rows.items():
                    if rows.get(path) != after:  # Another program has changed it since.
                        continue
                    if before is None:
                        del rows[path]
                    else:
                        rows[path] = before
            self._history.pop()
            self.classes = change.classes
            self._follow_file()
        return [photo for path in change.rows if (photo := self._find(path)) is not None]

    @contextlib.contextmanager
    def _changing(self, description: str) -> Iterator[tuple[dict[str, LabelRow], list[str]]]:
        """Yields the rows and the classes to change. If the change or its saving fails, nothing changes."""
        with self._lock:
            with self._file.editing() as rows:
                self._note_outside_changes()
                before, classes = self._file.rows, list(self.classes)
                yield rows, classes
            pairs = {path: (before.get(path), rows.get(path)) for path in {**before, **rows}}
            changed = {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}
            if changed or classes != self.classes:
                self._history.append(_Change(description, changed, self.classes))
            self.classes = classes
            self._follow_file()

    def _note_outside_changes(self) -> None:
        """Follows what another program has saved, and adds the labels that it replaced to the history."""
        rows = self._file.rows
        if rows is self._rows:
            return
        changed: _RowChanges = {}
        removed: _RowChanges = {}
        for path, before in self._rows.items():
            if (after := rows.get(path)) is None:
                removed[path] = before, after
            elif after.label != before.label:
                changed[path] = before, after
        # The removals come last, so that one undo brings them back and keeps the corrections.
        for verb, pairs in ("changing", changed), ("removing", removed):
            if pairs:
                description = f"{verb} {_counted(len(pairs), 'label')}"
                logger.warning("Another program has saved %s, %s.", self._file.path, description)
                self._history.append(_Change(description, pairs, self.classes, is_outside=True))
        self._follow_file()

    def _follow_file(self) -> None:
        """Takes the labels, and any new classes, from the file's rows."""
        rows, labels = self._file.rows, self._given.copy()
        self._rows = rows
        self._path_of = {photo: path for path in rows if (photo := self._find(path)) is not None}
        labels[list(self._path_of)] = [rows[path].label for path in self._path_of.values()]
        used = (rows[path].label for path in self._path_of.values())
        self.classes = [name for name in dict.fromkeys([*self.classes, *used]) if name != NO_CLASS]
        if not np.array_equal(labels, self._labels):
            self._labels = labels

    def _find(self, path: str) -> int | None:
        """Returns a row's photo. Its path starts from the pile, or is one that `fsljax suggest` prints."""
        if path in self._photo_of:
            return self._photo_of[path]
        key = path_key(path)
        if key not in self._photo_of:
            with contextlib.suppress(ValueError):  # The path is empty, or on another drive.
                key = path_key(os.path.relpath(key, self._pile))
        return self._photo_of.get(key)

    def _check_own(self, name: str) -> None:
        if name not in self.classes:
            raise UserError(f"There is no class {name!r}. The classes are {abbreviate(self.classes)}.")
        if name in self.support_classes:
            raise UserError(
                f"{name} is a class of the support or of the command. Change it there, and start again."
            )

    @staticmethod
    def _spelt(typed: str, classes: Sequence[str]) -> str:
        """Returns the class that a typed name means. Letter case counts only in a name of one letter."""
        if typed in classes:
            return typed
        name = class_name(typed)
        alike = (known for known in classes if len(name) > 1 and known.casefold() == name.casefold())
        return name if name in classes else next(alike, name)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
