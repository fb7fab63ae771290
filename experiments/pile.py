"""What an unlabelled pile and suggested labels add to the default classifier.

    python -m experiments.pile domains/* birds cartons --cache runs/domains [--tasks 20]

A task has up to 10 classes, or all classes of a domain that has the folders `support` and `queries`. Each
class gives its support, 5 test photos, and up to 24 for the pile.
Every accuracy is on the test photos, which are in neither the support nor the pile, except in "On the pile".

- Even: the pile has all of these photos.
- Skewed: the classes' shares are drawn from Dirichlet(1), and a quarter of the classes are only in the pile.
- Labels: from one photo a class, more are labelled in the even pile, either at random or as suggested in two
  rounds.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.domains import calibration_error, embedded, opened
from fsljax.classifier import suggestions
from fsljax.classifier.calibration import CalibratedLearner, calibrate
from fsljax.classifier.embedding import DEFAULT_BACKBONE
from fsljax.cli.process import keep_freed_memory
from fsljax.core.columns import markdown_table
from fsljax.features.method import parse_method
from fsljax.learners import Learner, Rows
from fsljax.learners.driver import FittedLearner
from fsljax.learners.self_training import SelfTrained
from fsljax.models import Backbone

SHOTS = 1, 5
TESTS, PHOTOS = 5, 30  # For each class: the test photos, and the most photos in all.


class Domain(NamedTuple):
    name: str
    rows: Rows
    labels: np.ndarray
    sides: np.ndarray  # 1 for a photo of the separate queries, and 0 for the others.


class Split(NamedTuple):
    """The photos of one task, as indices into a domain."""

    support: np.ndarray
    pile: np.ndarray
    test: np.ndarray


def read_domain(folder: Path, backbone: Backbone, args: argparse.Namespace) -> Domain:
    features = embedded(folder, backbone, "adapt", args)
    photos = np.arange(len(features.labels))
    is_query = photos >= features.origin.get("first_query", len(photos))
    return Domain(name=folder.name, rows=features.rows, labels=features.labels, sides=is_query.astype(int))


def draw(domain: Domain, shot: int, skewed: bool, seed: int) -> Split:
    rng = np.random.default_rng([seed, shot, skewed])
    classes = rng.permutation(np.unique(domain.labels))[: None if domain.sides.any() else 10]
    known = len(classes) - max(round(len(classes) / 4), 1) if skewed else len(classes)
    shares = rng.dirichlet(np.ones(len(classes))) if skewed else np.ones(len(classes))
    support, pile, test = [], [], []
    for rank, label in enumerate(classes):
        photos = rng.permutation(np.flatnonzero(domain.labels == label))[:PHOTOS]
        labelled = photos[domain.sides[photos] == 0][:shot]
        photos = photos[~np.isin(photos, labelled)]
        tested = photos[domain.sides[photos] == domain.sides.max()][:TESTS]
        photos = photos[~np.isin(photos, tested)]
        pile.append(photos[: round(len(photos) * shares[rank] / shares.max())])
        if rank < known:
            support.append(labelled)
            test.append(tested)
    return Split(
        support=by_class(domain, np.concatenate(support)),
        pile=rng.permutation(np.concatenate(pile)),
        test=np.concatenate(test),
    )


def by_class(domain: Domain, photos: np.ndarray) -> np.ndarray:
    return photos[np.argsort(domain.labels[photos], kind="stable")]


def numbered(domain: Domain, support: np.ndarray) -> np.ndarray:
    """Returns the labels of the support's photos, numbered from 0 without gaps."""
    return np.unique(domain.labels[support], return_inverse=True)[1]


def correct(domain: Domain, support: np.ndarray, photos: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return np.unique(domain.labels[support])[scores.argmax(1)] == domain.labels[photos]


def accuracy(learner: Learner, domain: Domain, support: np.ndarray, test: np.ndarray) -> float:
    support = by_class(domain, support)
    fitted = FittedLearner.fit(learner, domain.rows[support], numbered(domain, support))
    return 100 * correct(domain, support, test, fitted(domain.rows[test]).scores).mean()


def with_pile(learner: Learner, domain: Domain, split: Split) -> SelfTrained:
    return SelfTrained.wrapping(learner, domain.rows[split.pile], groups=np.arange(len(split.pile)))


def calibrated(learner: Learner, domain: Domain, support: np.ndarray) -> CalibratedLearner:
    return calibrate(learner, domain.rows[support], numbered(domain, support))


def gains(learner: Learner, domain: Domain, tasks: int) -> Iterator[float]:
    """Yields for each shot the accuracy without a pile, and the gains from an even and a skewed one."""
    for shot in SHOTS:
        for skewed in False, True:
            pairs = []
            for split in (draw(domain, shot, skewed, seed) for seed in range(tasks)):
                # The stand-in answers new photos in the same way, and does not cross-validate the pile.
                both = learner, with_pile(learner, domain, split).stand_in()
                pairs.append([accuracy(each, domain, split.support, split.test) for each in both])
            without, with_it = np.mean(pairs, 0)
            yield from [with_it - without] if skewed else [without, with_it - without]


def answers(learner: Learner, domain: Domain, shot: int, tasks: int) -> list[np.ndarray]:
    """Returns pairs of a calibrated score and whether it was right: without a pile, with it, and on it."""
    found: list[list[np.ndarray]] = [[], [], []]
    for split in (draw(domain, shot, False, seed) for seed in range(tasks)):
        plain = calibrated(learner, domain, split.support)
        trained = calibrated(with_pile(learner, domain, split), domain, split.support)
        cases = (plain, split.test), (trained, split.test), (trained, split.pile)
        for pairs, (fit, photos) in zip(found, cases, strict=True):
            scores = fit.probabilities(fit.fitted(domain.rows[photos]).scores)
            pairs.append(np.stack([scores.max(1), correct(domain, split.support, photos, scores)]))
    return [np.concatenate(pairs, axis=1) for pairs in found]


def labels(learner: Learner, domain: Domain, tasks: int) -> np.ndarray:
    """Returns the accuracy with 3 and with 5 random labels a class, and with 3 suggested ones."""
    sketches, found = suggestions.sketch(domain.rows), []
    for split in (draw(domain, 1, False, seed) for seed in range(tasks)):
        support, way = split.support, len(split.support)
        supports = [np.r_[support, split.pile[: more * way]] for more in (2, 4)]
        for _ in range(2):
            pile = split.pile[~np.isin(split.pile, support)]
            fit = calibrated(learner, domain, support)
            rows = domain.rows[pile]
            assessment = suggestions.assess(fit, rows, fit.fitted(rows))
            choice = suggestions.choose_for(fit, sketches[pile], assessment, way)
            support = by_class(domain, np.r_[support, pile[choice.known], pile[choice.unknown]])
        found.append([accuracy(learner, domain, each, split.test) for each in (*supports, support)])
    return np.mean(found, 0)


def print_table(header: list[str], names: list[str], measured: Iterable, digits: int) -> None:
    figures = []
    for name, row in zip(names, measured, strict=True):
        print(name, np.round(row, digits + 1), file=sys.stderr, flush=True)
        figures.append(row)
    rows = zip([*names, "Mean"], [*figures, np.mean(figures, 0)], strict=True)
    cells = [[name, *(f"{figure:.{digits}f}" for figure in row)] for name, row in rows]
    print(markdown_table(["Domain", *header], cells), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path, help="for each domain, a folder of class folders")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the features")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.set_defaults(classes=None, images=PHOTOS)
    parser.add_argument("--tasks", type=int, default=20)
    tables = ["pile", "labels", "calibration"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    args = parser.parse_args()
    keep_freed_memory()
    learner, backbone = parse_method("adapt").learner, opened(args.backbone)
    domains = [read_domain(folder, backbone, args) for folder in args.data]
    names = [domain.name for domain in domains]

    if "pile" in args.tables:
        header = [text for shot in SHOTS for text in (f"{shot}-shot", "Even gain", "Skewed gain")]
        print_table(header, names, (list(gains(learner, domain, args.tasks)) for domain in domains), 1)
    if "labels" in args.tables:
        header = ["3 random labels", "5 random labels", "3 suggested labels"]
        print_table(header, names, (labels(learner, domain, args.tasks) for domain in domains), 1)
    if "calibration" in args.tables:
        cases = "without a pile", "with a pile", "on the pile"
        header = [f"{shot}-shot {case}" for shot in SHOTS for case in cases]
        found = [[x for shot in SHOTS for x in answers(learner, own, shot, args.tasks)] for own in domains]
        print("Expected calibration error:\n")
        print_table(header, names, [[calibration_error(*pairs) for pairs in own] for own in found], 3)
        pooled = (np.concatenate(column, axis=1) for column in zip(*found, strict=True))
        print(
            "Over all domains' answers together:", *(f"{calibration_error(*pairs):.3f}" for pairs in pooled)
        )


if __name__ == "__main__":
    main()
