"""Finds near copies: re-saved, resized and recompressed images, and neighbouring frames of a clip.

The search looks only at pixels, so its answer is the same for every backbone. `signature.py` shrinks each
image, `candidates.py` proposes a few similar images for each, and `verify.py` decides on each proposed pair.
"""

import numpy as np
from jaxtyping import Bool, Int

from fsljax.data.copies.candidates import ProjectionTree
from fsljax.data.copies.signature import SIDE, Signatures, descriptors, signature, signatures
from fsljax.data.copies.verify import same_picture

__all__ = ["SIDE", "CopyIndex", "Signatures", "group_copies", "same_picture", "signature", "signatures"]

_TREES = 8
_DELEGATES = 16  # In every other tree, a group is represented by at most this many of its images.
_BLOCK = 128  # This many pairs are verified at a time, so that their planes stay in the processor's cache.


def group_copies(signatures: Signatures, digests: np.ndarray | None = None) -> Int[np.ndarray, " image"]:
    """Returns for each image the index of the first image in its group.

    A group holds the images that a chain of near copies connects, such as all frames of a clip. Images with
    equal `digests` share a group even if they are blank. Each tree proposes a few pairs for each image, and
    only across groups, so even thousands of copies of one image take time in proportion to their number.
    """
    count = len(signatures)
    groups = np.arange(count)
    if not count:
        return groups
    if digests is not None:
        groups = _first_alike(digests)
    vectors, tried = descriptors(signatures), np.empty(0, np.int64)
    for seed in range(_TREES):
        # A large group fills whole leaves, and would never meet its neighbours if it were always complete.
        rows = _delegates(groups, seed) if seed % 2 else np.arange(count)
        pairs = np.sort(rows[ProjectionTree(vectors[rows], seed).pairs(groups[rows])], axis=1)
        pairs = pairs[~np.isin(pairs @ [count, 1], tried)]
        # One match joins two groups, so only their most similar pair is tried in this round.
        pairs = pairs[np.unique(np.sort(groups[pairs], axis=1) @ [count, 1], return_index=True)[1]]
        tried = np.concatenate([tried, pairs @ [count, 1]])
        groups = _joined(groups, pairs[_verified(signatures, signatures, pairs)])
    return groups


class CopyIndex:
    """Finds near copies of known images among others, which may arrive in batches."""

    def __init__(self, known: Signatures):
        self._known = known
        vectors = descriptors(known)
        self._trees = [ProjectionTree(vectors, seed) for seed in range(_TREES)]

    def find(self, queries: Signatures) -> Int[np.ndarray, " query"]:
        """Returns for each query the index of a known image that shows the same picture, or else -1."""
        found = np.full(len(queries), -1)
        if not len(queries) or not len(self._known):
            return found
        vectors, tried = descriptors(queries), np.empty(0, np.int64)
        for tree in self._trees:
            pairs = tree.pairs_with(vectors)
            pairs = pairs[(found[pairs[:, 0]] < 0) & ~np.isin(pairs @ [len(self._known), 1], tried)]
            tried = np.concatenate([tried, pairs @ [len(self._known), 1]])
            matches = pairs[_verified(queries, self._known, pairs)]
            matched, best = np.unique(matches[:, 0], return_index=True)
            found[matched] = matches[best, 1]
        return found


def _delegates(groups: Int[np.ndarray, " image"], seed: int) -> Int[np.ndarray, " chosen"]:
    """Returns the indices of a few random images of each group."""
    order = np.lexsort([np.random.default_rng(seed).random(len(groups)), groups])
    position_in_group = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return order[position_in_group < _DELEGATES]


def _verified(
    first: Signatures, second: Signatures, pairs: Int[np.ndarray, "pair 2"]
) -> Bool[np.ndarray, " pair"]:
    same = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), _BLOCK):
        block = pairs[start : start + _BLOCK]
        same[start : start + _BLOCK] = same_picture(first[block[:, 0]], second[block[:, 1]])
    return same


def _joined(groups: Int[np.ndarray, " image"], pairs: Int[np.ndarray, "pair 2"]) -> Int[np.ndarray, " image"]:
    """Returns the groups after joining those of each pair of images."""
    if not len(pairs):
        return groups
    from scipy.sparse import coo_array, csgraph  # The import is slow, and most sets have no near copies.

    links = coo_array((np.ones(len(pairs), bool), tuple(groups[pairs].T)), shape=(len(groups), len(groups)))
    return _first_alike(csgraph.connected_components(links, directed=False)[1][groups])


def _first_alike(values: np.ndarray) -> Int[np.ndarray, " image"]:
    """Returns for each value the index of its first occurrence."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]
