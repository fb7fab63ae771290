"""Proposes pairs of images that may be near copies, without comparing all pairs."""

import numpy as np
from jaxtyping import Float, Int

_LEAF = 256  # The most images in a leaf. Only the images of one leaf are compared with each other.
_NEAREST = 3  # How many candidates one tree proposes for one image.
_MIN_COSINE = 0.8  # Images whose descriptors are less alike than this are no candidates.


class ProjectionTree:
    """A random projection tree (Dasgupta and Freund 2008), which puts similar descriptors in one leaf.

    Each level halves every node at its median along a random direction, so the tree is balanced even if all
    descriptors are equal. One tree separates some similar pairs, so a search uses several seeds.
    """

    def __init__(self, descriptors: Float[np.ndarray, "image dim"], seed: int):
        self._descriptors = descriptors
        depth = (max(len(descriptors) - 1, 0) // _LEAF).bit_length()
        rng = np.random.default_rng(seed)
        self._directions = rng.normal(size=(depth, descriptors.shape[1]))
        self._medians: list[np.ndarray] = []  # For each level, the value at which each node is split.
        self._leaves = [rng.permutation(len(descriptors))]  # Each seed splits equal descriptors differently.
        for direction in self._directions:
            position = descriptors @ direction
            nodes = [node[np.argsort(position[node], kind="stable")] for node in self._leaves]
            self._medians.append(np.array([position[node[len(node) // 2]] for node in nodes]))
            self._leaves = [half for node in nodes for half in np.split(node, [len(node) // 2])]

    def pairs(self, groups: Int[np.ndarray, " image"]) -> Int[np.ndarray, "pair 2"]:
        """Pairs each image with its nearest few in other groups. The most similar pairs come first."""
        found = []
        for leaf in self._leaves:
            cosines = self._descriptors[leaf] @ self._descriptors[leaf].T
            cosines[groups[leaf, None] == groups[leaf]] = 0
            found.append(_nearest(cosines, leaf, leaf))
        return _best_first(found)

    def pairs_with(self, queries: Float[np.ndarray, "query dim"]) -> Int[np.ndarray, "pair 2"]:
        """Pairs each query with its nearest few images in the tree. The most similar pairs come first."""
        reached = np.zeros(len(queries), int)
        for direction, medians in zip(self._directions, self._medians, strict=True):
            reached = 2 * reached + (queries @ direction >= medians[reached])
        order = np.argsort(reached, kind="stable")
        numbers, starts = np.unique(reached[order], return_index=True)
        found = []
        for number, rows in zip(numbers, np.split(order, starts[1:]), strict=True):
            leaf = self._leaves[number]
            found.append(_nearest(queries[rows] @ self._descriptors[leaf].T, rows, leaf))
        return _best_first(found)


def _nearest(
    cosines: Float[np.ndarray, "row column"],
    rows: Int[np.ndarray, " row"],
    columns: Int[np.ndarray, " column"],
) -> tuple[Int[np.ndarray, "pair 2"], Float[np.ndarray, " pair"]]:
    """Returns the pairs of each row with its best few columns that are similar enough, and their cosines."""
    hopeful = np.flatnonzero(cosines.max(axis=1) >= _MIN_COSINE)
    count = min(_NEAREST, len(columns))
    row = hopeful.repeat(count)
    column = np.argpartition(-cosines[hopeful], count - 1, axis=1)[:, :count].ravel()
    similar = cosines[row, column] >= _MIN_COSINE
    return np.column_stack([rows[row], columns[column]])[similar], cosines[row, column][similar]


def _best_first(
    found: list[tuple[Int[np.ndarray, "_ 2"], Float[np.ndarray, " _"]]],
) -> Int[np.ndarray, "pair 2"]:
    pairs, cosines = (np.concatenate(parts) for parts in zip(*found, strict=True))
    return pairs[np.argsort(-cosines, kind="stable")]
