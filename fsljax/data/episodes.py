"""Samples few-shot episodes, which are represented as indices of images."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.sides import Indices, Sides

_BLOCK = 250  # Episodes are drawn this many at a time, so episode n does not depend on how many follow it.
_STREAM = 1  # Separates these random numbers from those of the crops, which start from the same seed.
_MENDING_STREAM = 3  # The random numbers of episodes that are drawn again because of near copies.


@dataclasses.dataclass(frozen=True)
class Episodes:
    """The support and query images of several episodes, as indices into a set of images.

    Each episode's images are sorted by label. Padding comes last, with label -1 and index 0.
    """

    support: Int[np.ndarray, "episode support"]
    support_labels: Int[np.ndarray, "episode support"]
    query: Int[np.ndarray, "episode query"]
    query_labels: Int[np.ndarray, "episode query"]
    shot: int | None  # None if the number of support images varies.
    balanced: bool = False  # Whether every class has the same numbers of images, so that nothing is padded.

    @classmethod
    def of(cls, indices: Int[np.ndarray, "episode way image"], shot: int) -> "Episodes":
        """Builds balanced episodes. `indices[e, c]` has class c's support, and then its queries."""
        count, way, images = indices.shape

        def labels(per_class: int) -> Int[np.ndarray, "episode row"]:
            return np.broadcast_to(np.arange(way, dtype=np.int32).repeat(per_class), (count, way * per_class))

        return cls(
            support=indices[:, :, :shot].reshape(count, -1),
            support_labels=labels(shot),
            query=indices[:, :, shot:].reshape(count, -1),
            query_labels=labels(images - shot),
            shot=shot,
            balanced=True,
        )

    def __len__(self) -> int:
        return len(self.support)

    @functools.cached_property
    def way(self) -> int:
        """The largest number of classes in any episode."""
        return int(self.support_labels.max()) + 1

    @functools.cached_property
    def indices(self) -> Int[np.ndarray, "episode way image"]:
        """The array that `of` takes. Only balanced episodes have one."""
        if not self.balanced:
            raise AttributeError("Uneven episodes have no `indices`. Use `support` and `query`.")
        return np.concatenate([x.reshape(len(self), self.way, -1) for x in (self.support, self.query)], 2)

    def used(self) -> Int[np.ndarray, " image"]:
        """Returns the sorted indices of the images that occur in any episode."""
        return np.union1d(self.support[self.support_labels >= 0], self.query[self.query_labels >= 0])

    def among(self, images: Int[np.ndarray, " image"]) -> "Episodes":
        """Returns the episodes with each index replaced by its position in the sorted array `images`."""
        support, query = (images.searchsorted(x).astype(np.int32) for x in (self.support, self.query))
        return dataclasses.replace(self, support=support, query=query)

    def joined(self, *others: "Episodes") -> "Episodes":
        """Returns these episodes followed by others of the same kind, padded to a common size."""
        if not others:
            return self
        parts = (self, *others)
        return dataclasses.replace(
            self,
            support=stacked([part.support for part in parts], fill=0),
            support_labels=stacked([part.support_labels for part in parts], fill=-1),
            query=stacked([part.query for part in parts], fill=0),
            query_labels=stacked([part.query_labels for part in parts], fill=-1),
        )


def stacked(parts: Sequence[Int[np.ndarray, "_ _"]], fill: int) -> Int[np.ndarray, "episode row"]:
    """Concatenates 2-D arrays along their first axis, padding each with `fill` to the widest one's width."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=fill) for x in parts])


class Sampler:
    """Draws an episode's classes, and `images` images of each class, without replacement.

    `digests` has a hash for each image, which is equal for duplicates. If it is given, no episode holds the
    same content twice. `what` names the data in error messages.
    """

    def __init__(
        self,
        labels: Int[np.ndarray, " image"],
        classes: Sequence[str],
        way: int,
        images: int,
        what: str,
        digests: np.ndarray | None = None,
    ):
        self.way, self.images, self._classes, self._what = way, images, classes, what
        kept = np.arange(len(labels)) if digests is None else _deduplicated(labels, np.asarray(digests))
        self.all = _Pool(labels, np.arange(len(labels)), len(classes))
        self.distinct = _Pool(labels, kept, len(classes))
        self._digests = np.asarray(digests) if len(kept) < len(labels) else None
        if len(classes) < way:
            raise UserError(
                f"{what} has {len(classes)} classes, too few for {way}-way episodes. "
                "Add classes or lower the way."
            )
        counts = zip(classes, self.distinct.counts, self.all.counts, strict=True)
        small = []
        for name, distinct, total in counts:
            if distinct < images:
                copies = f", not counting {total - distinct} copies" if distinct < total else ""
                small.append(f"{name!r} ({distinct}{copies})")
        if small:
            raise UserError(
                f"An episode takes {images} images of a class (shots and queries), but in {what} these have "
                f"fewer: {abbreviate(small)}. Add images, or lower --shot or --queries (in a run, "
                "--config.eval.shots, --config.eval.queries or a stage's validation.shot)."
            )

    def sides(self, groups: np.ndarray | None, shot: int) -> Sides | None:
        """Returns what keeps `groups` on one side of `shot`-shot episodes, or None without near copies."""
        if groups is None or len(np.unique(groups[self.distinct.order])) == len(self.distinct.order):
            return None
        members, queries = self.distinct.members, self.images - shot
        return Sides(members, groups, self._classes, shot=shot, queries=queries, what=self._what)

    def draw(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "count way image"]:
        """Draws `count` independent episodes."""
        classes = _subsets(rng, np.full(count, len(self.all.counts)), self.way)
        indices = self.all.draw(rng, classes, self.images)
        if self._digests is not None:
            # Only episodes that hold a duplicate are drawn again, so a benchmark with a few duplicates
            # keeps nearly all its episodes.
            redraw = (np.diff(np.sort(self._digests[indices].reshape(count, -1))) == 0).any(1)
            indices[redraw] = self.distinct.draw(rng, classes[redraw], self.images)
        return indices

    def draw_disjoint(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "drawn way image"]:
        """Draws up to `count` episodes, no two of which share an image."""
        pools = [rng.permutation(pool) for pool in self.distinct.members]
        left = self.distinct.counts // self.images  # How many more episodes each class can take part in.
        episodes: list[list[np.ndarray]] = []
        while np.count_nonzero(left) >= self.way and len(episodes) < count:
            classes = rng.choice(len(left), self.way, replace=False, p=left / left.sum())
            left[classes] -= 1
            episodes.append([pools[c][left[c] * self.images :][: self.images] for c in classes])
        return np.array(episodes)


class _Pool:
    """Groups the `chosen` images by class. Class c has `counts[c]` indices in `order`, from `starts[c]`."""

    def __init__(self, labels: Int[np.ndarray, " image"], chosen: Int[np.ndarray, " chosen"], classes: int):
        self.counts = np.bincount(labels[chosen], minlength=classes)
        self.order = chosen[np.argsort(labels[chosen], kind="stable")]
        self.starts = self.counts.cumsum() - self.counts

    @functools.cached_property
    def members(self) -> list[Int[np.ndarray, " _"]]:
        """The indices of each class's images."""
        return np.split(self.order, self.starts[1:])

    def draw(
        self, rng: np.random.Generator, classes: Int[np.ndarray, "*batch"], images: int
    ) -> Int[np.ndarray, "*batch image"]:
        return self.order[self.starts[classes][..., None] + _subsets(rng, self.counts[classes], images)]


def sample_episodes(
    labels: Int[np.ndarray, " image"],
    classes: Sequence[str],
    *,
    way: int,
    shot: int,
    queries: int,
    count: int,
    seed: int = 0,
    repeat: int = 0,
    disjoint: bool = False,
    what: str = "the data",
    digests: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Episodes:
    """Samples `count` balanced episodes, determined by `seed` and `repeat`.

    With `disjoint`, no two episodes share an image, so there may be fewer than `count`. `Sampler` explains
    `what` and `digests`. `groups` has a value for each image, which is equal for near copies. An episode that
    has a group on both of its sides is drawn again, and all other episodes stay as they are.
    """
    sampler = Sampler(labels, classes, way, shot + queries, what, digests)
    sides = sampler.sides(groups, shot)
    if disjoint:
        most = len(labels) if sides else count  # Later episodes replace those that near copies rule out.
        indices = sampler.draw_disjoint(np.random.default_rng([seed, repeat, 0, _STREAM]), most)
        if len(indices) < 2:
            raise UserError(f"{what} is too small for two episodes that share no image. Lower the queries.")
    else:
        generators = (np.random.default_rng([seed, repeat, n, _STREAM]) for n in range(-(-count // _BLOCK)))
        indices = np.concatenate([sampler.draw(rng, _BLOCK) for rng in generators])[:count]
    if sides:
        classmates = None if disjoint else [sampler.distinct.members[label] for label in labels.tolist()]
        indices = _mended(indices, shot, sides, classmates, (seed, repeat))[:count]
        if disjoint and len(indices) < 2:
            raise UserError(
                f"{what} has too many near copies or frames of one clip for two episodes that share no image "
                "and keep such copies on one side. Leave out --disjoint, or add different pictures."
            )
    return Episodes.of(indices.astype(np.int32), shot)


def _mended(
    indices: Int[np.ndarray, "episode way image"],
    shot: int,
    sides: Sides,
    classmates: Sequence[Indices] | None,
    seed: tuple[int, int],
) -> Int[np.ndarray, "kept way image"]:
    """Returns the episodes, after drawing again those that have a group of near copies on both sides.

    `classmates` has, for each image, the images of its class. Without it, an episode may only rearrange its
    own images, and is dropped if that does not help.
    """
    _, way, images = indices.shape
    drawn, mended, kept = Episodes.of(indices, shot), indices.copy(), np.ones(len(indices), bool)
    for n in np.flatnonzero(sides.straddled(drawn.support, drawn.query)).tolist():
        pools = [row if classmates is None else classmates[row[0]] for row in indices[n]]
        rng = np.random.default_rng([*seed, n, _MENDING_STREAM])
        support, query = sides.draw(rng, pools, [shot] * way, [images - shot] * way)
        kept[n] = sum(map(len, [*support, *query])) == way * images
        if kept[n]:
            mended[n] = np.hstack([np.stack(support), np.stack(query)])
    return mended[kept]


def _deduplicated(labels: Int[np.ndarray, " image"], digests: np.ndarray) -> Int[np.ndarray, " kept"]:
    """Returns the sorted indices of one image for each distinct digest.

    An image that occurs in several classes stays in the class with the fewest distinct images.
    """
    contents = np.unique(digests, return_inverse=True)[1]
    once_a_class = np.unique(contents * (int(labels.max(initial=0)) + 1) + labels, return_index=True)[1]
    order = np.argsort(np.bincount(labels[once_a_class])[labels], kind="stable")
    return np.sort(order[np.unique(contents[order], return_index=True)[1]])


def _subsets(
    rng: np.random.Generator, totals: Int[np.ndarray, "*batch"], size: int
) -> Int[np.ndarray, "*batch size"]:
    """Draws `size` distinct integers below each total, in random order.

    It uses Floyd's algorithm, whose cost does not grow with the totals.
    """
    chosen = np.empty((size, *totals.shape), np.int32)
    draws = rng.random(chosen.shape)
    for i in range(size):
        top = totals - size + i
        draw = (draws[i] * (top + 1)).astype(np.int32)
        chosen[i] = np.where((chosen[:i] == draw).any(0), top, draw)
    return rng.permuted(np.moveaxis(chosen, 0, -1), axis=-1)
