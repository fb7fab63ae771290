"""Few-shot episodes, as indices of images."""

import dataclasses
from collections.abc import Sequence

import grain
import numpy as np
from jaxtyping import Int

from fsljax.core.errors import UserError

_BLOCK = 250  # Episodes are drawn this many at a time, so episode n does not depend on how many follow it.
_STREAM = 1  # Sets these random numbers apart from those of the crops, which start from the same seed.


@dataclasses.dataclass(frozen=True)
class Episodes:
    """In each episode, row c holds the images of its class c: the support first, then the queries."""

    indices: Int[np.ndarray, "episode way image"]
    shot: int

    def __len__(self) -> int:
        return len(self.indices)


class Sampler:
    """Draws classes, and images within them, without replacement."""

    def __init__(
        self, labels: Int[np.ndarray, " image"], classes: Sequence[str], way: int, images: int, what: str
    ):
        self.way, self.images = way, images
        self.counts = np.bincount(labels, minlength=len(classes))
        self.order, self.starts = np.argsort(labels, kind="stable"), self.counts.cumsum() - self.counts
        if len(classes) < way:
            raise UserError(
                f"{what} has {len(classes)} classes, too few for {way}-way episodes. "
                "Add classes or lower the way."
            )
        if small := [f"{c!r} ({n})" for c, n in zip(classes, self.counts, strict=True) if n < images]:
            more = f" and {len(small) - 5} more" if len(small) > 5 else ""
            raise UserError(
                f"An episode takes {images} images of a class (shots and queries), but in {what} these have "
                f"fewer: {', '.join(small[:5])}{more}. Add images, or lower --shot or --queries (in a run, "
                "--config.eval.shots, --config.eval.queries or a stage's validation.shot)."
            )

    def draw(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "count way image"]:
        classes = _subsets(rng, np.full(count, len(self.counts)), self.way)
        return self.order[self.starts[classes][..., None] + _subsets(rng, self.counts[classes], self.images)]

    def draw_disjoint(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "drawn way image"]:
        """Up to `count` episodes of which no two share an image."""
        pools = [rng.permutation(pool) for pool in np.split(self.order, self.starts[1:])]
        left, episodes = self.counts // self.images, list[list[np.ndarray]]()
        while np.count_nonzero(left) >= self.way and len(episodes) < count:
            classes = rng.choice(len(left), self.way, replace=False, p=left / left.sum())
            left[classes] -= 1
            episodes.append([pools[c][left[c] * self.images :][: self.images] for c in classes])
        return np.array(episodes)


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
) -> Episodes:
    sampler = Sampler(labels, classes, way, shot + queries, what)
    if disjoint:
        indices = sampler.draw_disjoint(np.random.default_rng([seed, repeat, 0, _STREAM]), count)
        if len(indices) < 2:
            raise UserError(f"{what} is too small for two episodes that share no image. Lower the queries.")
    else:
        blocks = grain.MapDataset.range(-(-count // _BLOCK)).map(
            lambda block: sampler.draw(np.random.default_rng([seed, repeat, block, _STREAM]), _BLOCK)
        )
        indices = np.concatenate([blocks[block] for block in range(len(blocks))])[:count]
    return Episodes(indices.astype(np.int32), shot)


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
