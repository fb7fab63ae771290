"""Counts the labels that make a pile 90% right, when following the page's suggestions and at random.

Every image under DATA is in the pile, and the name of its folder is its true label. A photo is right if it is
labelled, or if its guess is its true label. The features are kept, so a second run embeds nothing.
"""

import argparse
import itertools
import os
import tempfile
from collections.abc import Iterator

import numpy as np

from fsljax.classifier import Classifier
from fsljax.classifier.embedding import DEFAULT_BACKBONE
from fsljax.classifier.labelling import Labelling
from fsljax.core.columns import markdown_table

_STEP = 5  # The accuracy is measured after this many labels.


def suggested(labelling: Labelling) -> Iterator[int]:
    """Yields the photos in the page's order, asking for more when all that it shows are labelled."""
    while answers := labelling.suggest():
        yield from (answer.photo for answer in answers)


def labels_needed(labelling: Labelling, order: Iterator[int], target: float) -> int:
    """Labels photos in this order until the target is met, returns their number, and removes the labels."""
    truth = [os.path.basename(os.path.dirname(path)) for path in labelling.paths]
    everything, count = range(len(truth)), 0
    while photos := list(itertools.islice(order, _STEP)):
        labelling.label({photo: truth[photo] for photo in photos})
        count += len(photos)
        right = [
            (answer.label or answer.guess) == truth[answer.photo] for answer in labelling.answers(everything)
        ]
        if np.mean(right) >= target:
            break
    labelling.label(dict.fromkeys(everything))
    return count


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--orders", type=int, default=10, help="the number of random orders")
    parser.add_argument("--target", type=float, default=0.9)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        labelling = Labelling(args.data, os.path.join(folder, "labels.csv"), Classifier(args.backbone))
        size = len(labelling.paths)
        following = labels_needed(labelling, suggested(labelling), args.target)
        orders = (np.random.default_rng(seed).permutation(size).tolist() for seed in range(args.orders))
        random = [labels_needed(labelling, iter(order), args.target) for order in orders]
    rows = [
        ["suggested", str(following), ""],
        [f"random, mean of {len(random)}", f"{np.mean(random):.0f}", f"{min(random)} to {max(random)}"],
    ]
    print(f"Labels until {args.target:.0%} of {size:,} photos are right:\n")
    print(markdown_table(["order", "labels", "range"], rows))


if __name__ == "__main__":
    main()
