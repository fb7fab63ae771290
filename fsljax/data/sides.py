"""Keeps each group of near copies on one side of an episode: in the support or among the queries."""

import functools
import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate

logger = logging.getLogger(__name__)

Indices = Int[np.ndarray, " _"]
ByClass = Sequence[Indices]

_DOMINANT = 0.75  # A group that holds more than this share of its class may be cut.
_SAMPLE = 8  # A large class is divided from a sample of this many times the images wanted, if that suffices.
_TRIES = 20  # How often an episode is drawn again, at most, because two of its classes share a group.


class Sides:
    """Draws the support and the queries of a class from different groups.

    `members` has the images of each class, and `groups` a value for each image, which is equal for near
    copies. Every class must be able to supply `shot` and `queries` images, or a `UserError` is raised. The
    exception is a class that is nearly all one group, such as a single long clip. Hardly any setting would
    suit it, so the group is cut into the fewest stretches of consecutive images that allow an episode.
    """

    def __init__(
        self,
        members: ByClass,
        groups: np.ndarray,
        classes: Sequence[str],
        *,
        shot: int,
        queries: int,
        what: str,
    ):
        self._members, self._shot, self._queries, self._what = members, shot, queries, what
        self._groups = np.unique(groups, return_inverse=True)[1]
        counts = np.bincount(self._groups[np.concatenate(members)])
        self._shared = counts[counts > 1]  # The size of each group that has more than one image.
        self._cut_classes, short = [], {}
        for name, images in zip(classes, members, strict=True):
            sizes = self._sizes(images)
            if _can_supply(sizes, shot, queries):
                continue
            if max(sizes) > _DOMINANT * len(images):
                self._cut_largest_group(images)
                self._cut_classes.append(name)
            else:
                short[name] = sizes
        if short:
            raise self._too_few(short)

    def announce(self) -> None:
        """Tells the user how many near copies there are, and what episodes do about them."""
        logger.info(
            "In %s, %s images are near copies or frames of one clip, in %s. An episode keeps each group "
            "on one side: in the support or among the queries.",
            self._what,
            f"{self._shared.sum():,}",
            f"{len(self._shared):,} groups" if len(self._shared) > 1 else "one group",
        )
        if self._cut_classes:
            logger.warning(
                "In %s, these classes are nearly all one picture or one clip: %s. Their support and queries "
                "come from different stretches of it, so the accuracy says little about new pictures. Add "
                "different pictures to these classes.",
                self._what,
                abbreviate([repr(name) for name in self._cut_classes]),
            )

    def straddled(
        self, support: Int[np.ndarray, "episode support"], query: Int[np.ndarray, "episode query"]
    ) -> Bool[np.ndarray, " episode"]:
        """Returns whether each episode has a group on both of its sides."""
        # After sorting, a group's last support image and its first query are neighbours, even and then odd.
        keys = np.sort(np.concatenate([2 * self._groups[support], 2 * self._groups[query] + 1], axis=1))
        return ((np.diff(keys) == 1) & (keys[:, :-1] % 2 == 0)).any(axis=1)

    def draw(
        self, rng: np.random.Generator, pools: ByClass, shots: Sequence[int], queries: Sequence[int]
    ) -> tuple[ByClass, ByClass]:
        """Draws one episode's support and queries from `pools`, the images of each of its classes.

        A class gets fewer images than `shots` and `queries` ask for if its groups leave no more.
        """
        for _ in range(_TRIES):
            support, query = zip(
                *map(functools.partial(self._draw_class, rng), pools, shots, queries), strict=True
            )
            if not self.straddled(np.concatenate(support)[None], np.concatenate(query)[None])[0]:
                break
        return support, query

    def _draw_class(
        self, rng: np.random.Generator, pool: Indices, shot: int, queries: int
    ) -> tuple[Indices, Indices]:
        size = _SAMPLE * (shot + queries)
        if size < len(pool):
            support, query = self._divide(rng.choice(pool, size, replace=False), shot, queries)
            if (len(support), len(query)) == (shot, queries):
                return support, query
        return self._divide(rng.permutation(pool), shot, queries)

    def _divide(self, images: Indices, shot: int, queries: int) -> tuple[Indices, Indices]:
        """Divides shuffled images. The support takes the first ones whose groups it has room for."""
        _, first, groups, sizes = np.unique(
            self._groups[images], return_index=True, return_inverse=True, return_counts=True
        )
        taken, room, found = np.zeros(len(sizes), bool), len(images) - queries, 0
        for group in groups:
            if not taken[group] and sizes[group] <= room:
                taken[group], room = True, room - sizes[group]
            found += taken[group]
            if found == shot:
                break
        if found < self._shot:  # The first groups left a gap that no other group fits.
            order = np.argsort(first)
            taken[:] = False
            taken[order[_support_groups(sizes[order].tolist(), self._shot, self._queries)]] = True
        return images[taken[groups]][:shot], images[~taken[groups]][:queries]

    def _sizes(self, images: Indices) -> list[int]:
        return np.unique(self._groups[images], return_counts=True)[1].tolist()

    def _cut_largest_group(self, images: Indices) -> None:
        values, sizes = np.unique(self._groups[images], return_counts=True)
        chain = images[self._groups[images] == values[sizes.argmax()]]
        unused = len(self._groups) + images  # A value for each image that no other class has.
        for stretches in range(2, len(chain) + 1):
            self._groups[chain] = unused[np.arange(len(chain)) * stretches // len(chain)]
            if _can_supply(self._sizes(images), self._shot, self._queries):
                return
        self._groups[images] = unused

    def _too_few(self, short: dict[str, list[int]]) -> UserError:
        """Returns the error for classes with groups of these sizes, which advises a setting that works."""
        divisible = [
            sizes for sizes in map(self._sizes, self._members) if max(sizes) <= _DOMINANT * sum(sizes)
        ]
        shot, queries = next(
            (shot, queries)
            for shot in range(self._shot, 0, -1)
            for queries in range(self._queries, 0, -1)
            if all(_can_supply(sizes, shot, queries) for sizes in divisible)
        )
        flags, fields = f"--queries {queries}", f"--config.eval.queries={queries}"
        if shot < self._shot:
            flags, fields = (
                f"--shot {shot} {flags}",
                f"--config.eval.shots={shot} {fields}, and no higher validation.shot",
            )
        listing = [f"{name!r} ({sum(sizes)} images in {len(sizes)} groups)" for name, sizes in short.items()]
        return UserError(
            f"Near copies and frames of one clip must stay on one side of an episode. In {self._what}, that "
            f"leaves too few images for {self._shot}-shot episodes with {self._queries} queries in these "
            f"classes: {abbreviate(listing)}. Add different pictures, or use {flags} (in a run, {fields})."
        )


def _can_supply(sizes: list[int], shot: int, queries: int) -> bool:
    return bool(_support_groups(sizes, shot, queries))


def _support_groups(sizes: list[int], shot: int, queries: int) -> list[int]:
    """Returns the positions of groups that hold `shot` images or more, and leave `queries` or more.

    The list is empty if there are no such groups. This is a subset sum, but only sums below `shot` are kept.
    """
    room = sum(sizes) - queries
    partial: dict[int, list[int]] = {0: []}  # For each sum, some groups that have it.
    for position, size in enumerate(sizes):
        for total, chosen in list(partial.items()):
            if shot <= total + size <= room:
                return [*chosen, position]
            if total + size < shot:
                partial.setdefault(total + size, [*chosen, position])
    return []
