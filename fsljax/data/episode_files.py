"""Converts episodes to and from the arrays that a file of saved episodes holds."""

from collections.abc import Mapping

import numpy as np

from fsljax.data.episodes import Episodes

_UNEVEN = "support", "support_labels", "query", "query_labels"


def episode_arrays(episodes: Episodes) -> dict[str, np.ndarray]:
    """Returns the arrays that store the episodes of one shot, by their names in the file."""
    if episodes.balanced:
        return {f"episodes_{episodes.shot}": episodes.indices}
    return {f"{name}_{episodes.shot or 'variable'}": getattr(episodes, name) for name in _UNEVEN}


def stored_episodes(arrays: Mapping[str, np.ndarray], shot: int | None) -> Episodes:
    """Returns the episodes of one shot, from the arrays of a file."""
    if shot and f"episodes_{shot}" in arrays:
        return Episodes.of(arrays[f"episodes_{shot}"], shot)
    columns = {name: arrays[f"{name}_{shot or 'variable'}"] for name in _UNEVEN}
    return Episodes(**columns, shot=shot, balanced=False)
