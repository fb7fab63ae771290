"""Works out what a classifier must change to hold exactly the photos of a labelled set."""

import dataclasses
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from fsljax.classifier.photos import Photos
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.dataset import ImageSet


@dataclasses.dataclass(frozen=True)
class SupportChanges:
    """What `Classifier.sync` has changed. Photos are given by their names."""

    added: list[str]
    moved: list[str]  # The photos that now have another class.
    removed: list[str]
    added_classes: list[str]
    removed_classes: list[str]

    def __str__(self) -> str:
        lines = [
            f"Photos: {len(self.added):,} added, {len(self.moved):,} moved, {len(self.removed):,} removed."
        ]
        lists = {
            "Added": self.added,
            "Moved to another class": self.moved,
            "Removed": self.removed,
            "New classes": self.added_classes,
            "Removed classes": self.removed_classes,
        }
        return "\n".join(lines + [f"{title}: {abbreviate(names)}" for title, names in lists.items() if names])


class SyncPlan(NamedTuple):
    kept: Photos | None  # The photos that need no embedding, with their new names and classes.
    new: ImageSet  # The images that do.
    changes: SupportChanges


def plan(known: Photos | None, images: ImageSet) -> SyncPlan:
    """Matches surveyed images with the known photos by their content, so that a moved photo is recognised."""
    names, digests = list(images.names), np.asarray(images.digests).tolist()
    classes = [images.classes[label] for label in images.labels]
    if known is None:
        return SyncPlan(None, images, SupportChanges(names, [], [], list(images.classes), []))
    unmatched = defaultdict[int, list[int]](list)  # The rows of `known`, by digest.
    for row, digest in enumerate(known.digests.tolist()):
        unmatched[digest].append(row)
    row_of: dict[int, int] = {}
    # One photo may be in two classes, so those that stay in their class are matched first.
    for same_class in True, False:
        for index, digest in enumerate(digests):
            rows = (r for r in unmatched[digest] if not same_class or known.class_names[r] == classes[index])
            if index not in row_of and (match := next(rows, None)) is not None:
                row_of[index] = match
                unmatched[digest].remove(match)

    if known and not row_of and set(classes).isdisjoint(known.classes):
        raise UserError(
            f"The folders share no photo and no class with the classifier, whose classes are "
            f"{abbreviate(known.classes)}, so syncing would remove all of it. Check the folder's name, or "
            "fit a new classifier."
        )

    new_names, new_classes = list(known.names), list(known.class_names)
    for index, row in row_of.items():
        new_classes[row] = classes[index]
        if not re.fullmatch(r"#\d+", names[index]):  # An image that has no path keeps its earlier name.
            new_names[row] = names[index]
    relabelled = dataclasses.replace(known, names=new_names, class_names=new_classes)
    new = [index for index in range(len(images)) if index not in row_of]
    changes = SupportChanges(
        added=[names[index] for index in new],
        moved=sorted(names[i] for i, row in row_of.items() if known.class_names[row] != classes[i]),
        removed=sorted(known.names[row] for rows in unmatched.values() for row in rows),
        added_classes=sorted(set(images.classes) - set(known.classes)),
        removed_classes=sorted(set(known.classes) - set(images.classes)),
    )
    kept = relabelled.take(np.array(list(row_of.values()))) if row_of else None
    return SyncPlan(kept, images.take(np.array(new, int)), changes)
