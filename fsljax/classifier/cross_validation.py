"""Scores the support by cross-validation, without ever holding the scores of all photos for all classes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from fsljax.core.progress import progress
from fsljax.learners import Learner, Rows
from fsljax.learners.driver import FittedLearner
from fsljax.methods.sphere import unit

FOLDS = 5
_CLIP = 6  # This many versions of one picture are taken for a clip, and fewer for copies of one photo.
_BLOCK = 256  # The number of held-out photos that are scored at once.


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledRows:
    """The features and labels of a support, with one row for each photo."""

    rows: Rows
    labels: Int[np.ndarray, " photo"]  # In ascending order, with at least one photo in each class.
    # Photos that show the same picture have the same number. A function defers the search for them.
    groups: Int[np.ndarray, " photo"] | Callable[[], Int[np.ndarray, " photo"]]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def way(self) -> int:
        return int(self.labels[-1]) + 1

    @functools.cached_property
    def units(self) -> Float[np.ndarray, "photo dim"]:
        """Each photo's pooled feature, scaled to unit length."""
        return unit(np.asarray(self.rows.features))

    @functools.cached_property
    def class_sums(self) -> Float[np.ndarray, "way dim"]:
        """The sum of `units` over the photos of each class."""
        return np.add.reduceat(self.units, np.flatnonzero(np.diff(self.labels, prepend=-1)), dtype=np.float64)

    @functools.cached_property
    def class_directions(self) -> Float[np.ndarray, "way dim"]:
        """The mean of `units` in each class, scaled to unit length."""
        return unit(self.class_sums).astype(np.float32)

    @functools.cached_property
    def pictures(self) -> Int[np.ndarray, " photo"]:
        """For each photo, the first photo of any class that shows the same picture, which may be itself."""
        groups = self.groups() if callable(self.groups) else self.groups
        _, first, picture = np.unique(groups, return_index=True, return_inverse=True)
        return first[picture]

    @functools.cached_property
    def originals(self) -> Int[np.ndarray, " photo"]:
        """Like `pictures`, but the first photo is taken from the photo's own class."""
        pairs = np.stack([self.labels, self.pictures], axis=1)
        _, first, picture = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        return first[picture.ravel()]

    @functools.cached_property
    def picture_sums(self) -> Float[np.ndarray, "photo dim"]:
        """In the row of each original, the sum of `units` over it and its copies. Other rows are zero."""
        sums = np.zeros_like(self.units)
        np.add.at(sums, self.originals, self.units)
        return sums

    @property
    def is_original(self) -> Bool[np.ndarray, " photo"]:
        """Marks one photo of each distinct picture of each class."""
        return self.originals == np.arange(len(self))

    @property
    def distinct(self) -> Int[np.ndarray, " way"]:
        """The number of distinct pictures in each class."""
        return np.bincount(self.labels[self.is_original])

    @property
    def testable(self) -> int:
        """The number of distinct pictures that can be held out, which are all but a class's only one."""
        return int(self.distinct.sum(where=self.distinct > 1))

    def with_clips_split(self) -> "LabelledRows":
        """Returns this support, but a class that is many versions of one picture counts each as distinct."""
        is_clip = (self.distinct == 1) & (np.bincount(self.labels) >= _CLIP)
        groups = np.where(is_clip[self.labels], np.arange(len(self)), self.originals)
        return dataclasses.replace(self, groups=groups)


@dataclasses.dataclass(frozen=True, eq=False)
class ScoredBlock:
    """The scores of some photos, from a classifier that saw neither them nor their copies."""

    photos: Int[np.ndarray, " held"]  # Their indices in the support.
    scores: Float[np.ndarray, "held way"]
    familiarity: Float[np.ndarray, " held"]


def folds_of(support: LabelledRows) -> Int[np.ndarray, " photo"]:
    """Returns each photo's fold, or -1 if it shows the only picture of its class and cannot be held out.

    The folds are stratified: each takes every fifth distinct picture of each class, with all of its copies.
    """
    distinct = support.distinct
    in_earlier_classes = distinct.cumsum() - distinct
    rank = support.is_original.cumsum()[support.originals] - 1 - in_earlier_classes[support.labels]
    return np.where(distinct[support.labels] > 1, rank % FOLDS, -1)


def cross_validate(
    learner: Learner,
    support: LabelledRows,
    *,
    among: Bool[np.ndarray, " photo"] | bool = True,
    at_most: int | None = None,
) -> Iterator[ScoredBlock]:
    """Yields the held-out scores of the support photos, a block at a time.

    Only the photos that `among` marks are scored. `at_most` limits their number, and they then come from as
    few folds as possible.
    """
    folds = folds_of(support)
    photos = np.flatnonzero((folds >= 0) & among)
    if at_most is not None:
        last_fold = np.searchsorted(np.bincount(folds[photos]).cumsum(), at_most)
        photos = evenly_spaced(photos[folds[photos] <= last_fold], at_most)
    with progress("Cross-validating", len(photos), "photos") as advance:
        for fold in np.unique(folds[photos]):
            fitted = FittedLearner.fit(learner, support.rows, support.labels, left_out=folds == fold)
            held = photos[folds[photos] == fold]
            # A transductive learner's answers would change if its queries were split.
            size = len(held) if learner.needs.queries else _BLOCK
            for block in np.split(held, range(size, len(held), size)):
                scores, _, familiarity = fitted(support.rows[block])
                if familiarity is None:
                    familiarity = _held_out_cosines(support, block)
                yield ScoredBlock(photos=block, scores=scores, familiarity=familiarity)
                advance(len(block))


def evenly_spaced(indices: Int[np.ndarray, " index"], at_most: int) -> Int[np.ndarray, " chosen"]:
    """Returns up to `at_most` of the indices, spread evenly over all of them."""
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), at_most)).astype(int)]


def _held_out_cosines(support: LabelledRows, photos: Int[np.ndarray, " held"]) -> Float[np.ndarray, " held"]:
    """Returns each photo's cosine with the nearest class mean, leaving out the photo and its copies."""
    x, labels = support.units[photos], support.labels[photos]
    own_pictures = support.picture_sums[support.originals[photos]]
    cosines = x @ support.class_directions.T
    cosines[np.arange(len(x)), labels] = (x * unit(support.class_sums[labels] - own_pictures)).sum(1)
    return cosines.max(1)
