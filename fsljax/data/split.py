"""Splits a data set by class, and checks that existing splits share no class."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.dataset import Dataset


def split_classes(
    classes: Sequence[str], val_share: float, test_share: float, way: int, seed: int, what: str
) -> dict[str, list[str]]:
    """Divides classes at random into train, val and test. `what` names the data in the error message.

    Test and validation each get at least `way` classes, enough for an episode. If `val_share` is 0, there is
    no validation split.
    """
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


def shared_classes(dataset: Dataset) -> Iterator[str]:
    """Yields a message for each pair of splits that have a class in common."""
    for (first, ours), (second, theirs) in itertools.combinations(dataset.splits.items(), 2):
        if classes := sorted(set(ours.classes) & set(theirs.classes)):
            yield (
                f"{first} and {second} share classes, so those are not novel: {abbreviate(classes)}. "
                "Keep each in one split, or take the splits as one set with --pool-splits."
            )
