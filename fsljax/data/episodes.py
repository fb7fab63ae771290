"""Few-shot episodes, as indices of images."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from fsljax.core.errors import UserError

_BLOCK = 250  # Episodes are drawn this many at a time, so episode n does not depend on how many follow it.
_STREAM = 1  # Sets these random numbers apart from those of the crops, which start from the same seed.


@dataclasses.dataclass(frozen=True)
class FlatEpisodes:
    """Episodes of any shape. Rows are sorted by label. Padding comes last, with label -1 and index 0."""

    support: Int[np.ndarray, "episode support"]
    support_labels: Int[np.ndarray, "episode support"]
    query: Int[np.ndarray, "episode query"]
    query_labels: Int[np.ndarray, "episode query"]
    shot: int | None  # None where it varies.

    def __len__(self) -> int:
        return len(self.support)

    @functools.cached_property
    def way(self) -> int:
        """The largest of any episode."""
        return int(self.support_labels.max()) + 1

    def among(self, images: Int[np.ndarray, " image"]) -> "FlatEpisodes":
        """With each index replaced by its place among these sorted ones."""
        support, query = (images.searchsorted(x).astype(np.int32) for x in (self.support, self.query))
        return dataclasses.replace(self, support=support, query=query)

    def joined(self, *others: "FlatEpisodes") -> "FlatEpisodes":
        fills = {"support": 0, "support_labels": -1, "query": 0, "query_labels": -1}
        columns = (stacked([getattr(e, name) for e in (self, *others)], fill) for name, fill in fills.items())
        return FlatEpisodes(*columns, shot=self.shot)  # type: ignore[misc, arg-type]


@dataclasses.dataclass(frozen=True)
class Episodes:
    """In each episode, row c holds the images of its class c: the support first, then the queries.

    They can also be read as `FlatEpisodes` are.
    """

    indices: Int[np.ndarray, "episode way image"]
    shot: int

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def way(self) -> int:
        return self.indices.shape[1]

    @functools.cached_property
    def support(self) -> Int[np.ndarray, "episode support"]:
        return self.indices[:, :, : self.shot].reshape(len(self), -1)

    @functools.cached_property
    def query(self) -> Int[np.ndarray, "episode query"]:
        return self.indices[:, :, self.shot :].reshape(len(self), -1)

    @property
    def support_labels(self) -> Int[np.ndarray, "episode support"]:
        return self._labels(self.support)

    @property
    def query_labels(self) -> Int[np.ndarray, "episode query"]:
        return self._labels(self.query)

    def among(self, images: Int[np.ndarray, " image"]) -> "Episodes":
        return Episodes(images.searchsorted(self.indices).astype(np.int32), self.shot)

    def joined(self, *others: "Episodes") -> "Episodes":
        return Episodes(np.concatenate([each.indices for each in (self, *others)]), self.shot)

    def _labels(self, rows: Int[np.ndarray, "episode row"]) -> Int[np.ndarray, "episode row"]:
        labels = np.arange(self.way, dtype=np.int32).repeat(rows.shape[1] // self.way)
        return np.broadcast_to(labels, rows.shape)


AnyEpisodes = Episodes | FlatEpisodes


def stacked(parts: Sequence[Int[np.ndarray, "_ _"]], fill: int) -> Int[np.ndarray, "episode row"]:
    """One below the other, each padded to the widest."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=fill) for x in parts])


class Sampler:
    """Draws classes, and images within them, without replacement.

    `digests` has a value for each image, equal for copies. No episode then holds an image twice.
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
        self.way, self.images = way, images
        kept = np.arange(len(labels)) if digests is None else _originals(labels, np.asarray(digests))
        self.all = _Pool(labels, np.arange(len(labels)), len(classes))
        self.distinct = _Pool(labels, kept, len(classes))
        self._digests = np.asarray(digests) if len(kept) < len(labels) else None
        if len(classes) < way:
            raise UserError(
                f"{what} has {len(classes)} classes, too few for {way}-way episodes. "
                "Add classes or lower the way."
            )
        counts = zip(classes, self.distinct.counts, self.all.counts, strict=True)
        if small := [
            f"{name!r} ({n}{f', not counting {total - n} copies' * int(n < total)})"
            for name, n, total in counts
            if n < images
        ]:
            more = f" and {len(small) - 5} more" if len(small) > 5 else ""
            raise UserError(
                f"An episode takes {images} images of a class (shots and queries), but in {what} these have "
                f"fewer: {', '.join(small[:5])}{more}. Add images, or lower --shot or --queries (in a run, "
                "--config.eval.shots, --config.eval.queries or a stage's validation.shot)."
            )

    def draw(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "count way image"]:
        classes = _subsets(rng, np.full(count, len(self.all.counts)), self.way)
        indices = self.all.draw(rng, classes, self.images)
        if self._digests is not None:
            # Only these are drawn again, so a benchmark with a few copies keeps nearly all its episodes.
            spoilt = (np.diff(np.sort(self._digests[indices].reshape(count, -1))) == 0).any(1)
            indices[spoilt] = self.distinct.draw(rng, classes[spoilt], self.images)
        return indices

    def draw_disjoint(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "drawn way image"]:
        """Up to `count` episodes of which no two share an image."""
        pools = [rng.permutation(pool) for pool in np.split(self.distinct.order, self.distinct.starts[1:])]
        left, episodes = self.distinct.counts // self.images, list[list[np.ndarray]]()
        while np.count_nonzero(left) >= self.way and len(episodes) < count:
            classes = rng.choice(len(left), self.way, replace=False, p=left / left.sum())
            left[classes] -= 1
            episodes.append([pools[c][left[c] * self.images :][: self.images] for c in classes])
        return np.array(episodes)


class _Pool:
    """Some of a set's images, class by class."""

    def __init__(self, labels: Int[np.ndarray, " image"], chosen: Int[np.ndarray, " chosen"], classes: int):
        self.counts = np.bincount(labels[chosen], minlength=classes)
        self.order = chosen[np.argsort(labels[chosen], kind="stable")]
        self.starts = self.counts.cumsum() - self.counts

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
) -> Episodes:
    sampler = Sampler(labels, classes, way, shot + queries, what, digests)
    if disjoint:
        indices = sampler.draw_disjoint(np.random.default_rng([seed, repeat, 0, _STREAM]), count)
        if len(indices) < 2:
            raise UserError(f"{what} is too small for two episodes that share no image. Lower the queries.")
    else:
        import grain  # It imports Orbax, and `predict` would wait for both.

        blocks = grain.MapDataset.range(-(-count // _BLOCK)).map(
            lambda block: sampler.draw(np.random.default_rng([seed, repeat, block, _STREAM]), _BLOCK)
        )
        indices = np.concatenate([blocks[block] for block in range(len(blocks))])[:count]
    return Episodes(indices.astype(np.int32), shot)


def _originals(labels: Int[np.ndarray, " image"], digests: np.ndarray) -> Int[np.ndarray, " kept"]:
    """One image of each content. One that has several labels stays in the class that can least spare it."""
    contents = np.unique(digests, return_inverse=True)[1]
    once_a_class = np.unique(contents * (int(labels.max(initial=0)) + 1) + labels, return_index=True)[1]
    order = np.argsort(np.bincount(labels[once_a_class])[labels], kind="stable")
    return np.sort(order[np.unique(contents[order], return_index=True)[1]])


def _subsets(
    rng: np.random.Generator, totals: Int[np.ndarray, "*batch"], size: int
) -> Int[np.ndarray, "*batch size"]:
    """Distinct numbers below each total, in random order. Floyd's algorithm never touches the rest."""
    chosen = np.empty((size, *totals.shape), np.int32)
    draws = rng.random(chosen.shape)
    for i in range(size):
        top = totals - size + i
        draw = (draws[i] * (top + 1)).astype(np.int32)
        chosen[i] = np.where((chosen[:i] == draw).any(0), top, draw)
    return rng.permuted(np.moveaxis(chosen, 0, -1), axis=-1)
