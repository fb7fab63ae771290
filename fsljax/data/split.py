"""A seeded split by class, for sets that come without one."""

from collections.abc import Sequence

import numpy as np

from fsljax.core.errors import UserError


def split_classes(
    classes: Sequence[str], val_share: float, test_share: float, way: int, seed: int, what: str
) -> dict[str, list[str]]:
    """Validation, unless its share is 0, and test each get at least the `way` classes of an episode."""
    test = max(round(test_share * len(classes)), way)
    val = max(round(val_share * len(classes)), way) if val_share else 0
    if len(classes) - val - test < 2:
        raise UserError(
            f"{what} has {len(classes)} classes, too few to keep {val} for validation, {test} for testing "
            "and two for training. Add classes, lower --config.eval.way or set --config.data.val_share=0. "
            "To classify a few classes without training, use `fsljax predict`."
        )
    order = np.random.default_rng(seed).permutation(len(classes))
    parts = {"train": order[test + val :], "val": order[test : test + val], "test": order[:test]}
    return {name: sorted(classes[index] for index in part) for name, part in parts.items() if len(part)}
