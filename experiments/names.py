"""What class names and a second backbone add: `--quality best` beside the default and two baselines.

    python -m experiments.names domains/* birds cartons --cache runs/domains

All columns meet the same episodes, which are those of `experiments.domains`. "Meaningless" replaces the names
by `class A`, `class B` and so on, and "numbers" by `0`, `1` and so on, in a new random order in each episode.
"Zero-shot" is `--classes`, and scikit-learn's logistic regression is on SigLIP's feature. The last two
columns are expected calibration errors.
"""

import argparse
import dataclasses
import string
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.domains import calibration_error, draw_episodes, embedded, logistic_regression, opened
from fsljax.classifier.by_name import zero_shot
from fsljax.classifier.calibration import CalibratedLearner, calibrate
from fsljax.classifier.embedding import DEFAULT_BACKBONE
from fsljax.classifier.names import ClassNames
from fsljax.classifier.quality import TEXT_BACKBONE, joint_learner
from fsljax.cli.process import keep_freed_memory
from fsljax.core.columns import markdown_table
from fsljax.data.episodes import Episodes
from fsljax.features import Features
from fsljax.features.method import parse_method
from fsljax.learners import Learner, Rows
from fsljax.learners.driver import FittedLearner
from fsljax.models import Backbone

ADAPT = parse_method("adapt")
ACCURACIES = [
    "whole+adapt",
    "fast",
    "best",
    "no names",
    "meaningless",
    "numbers",
    "zero-shot",
    "scikit-learn",
]
ERRORS = ["ECE, best", "ECE, zero-shot"]


@dataclasses.dataclass(frozen=True)
class Domain:
    """The features of one data set."""

    whole: Rows  # The default backbone's, with the views `whole`.
    fast: Rows
    siglip: Features
    best: Rows

    @classmethod
    def of(cls, folder: Path, default: Backbone, siglip: Backbone, args: argparse.Namespace) -> "Domain":
        fast, main = (embedded(folder, backbone, "adapt", args) for backbone in (default, siglip))
        return cls(
            whole=embedded(folder, default, "whole+adapt", args).rows,
            fast=fast.rows,
            siglip=main,
            # A `BackbonePair` gives the same readouts, but would embed every image again.
            best=dataclasses.replace(main.rows, readouts=(*fast.rows.readouts, *main.rows.readouts)),
        )


def probabilities(fit: CalibratedLearner, query: Rows) -> np.ndarray:
    return fit.probabilities(fit.fitted(query).scores)


def each_episode(domain: Domain, episodes: Episodes, names: ClassNames) -> Iterator[list[np.ndarray]]:
    """Yields the scores of each column but scikit-learn's. Those of best and zero-shot are probabilities."""
    rng, way, labels = np.random.default_rng(0), episodes.way, episodes.support_labels[0]
    letters = [f"class {string.ascii_uppercase[label % 26] * (label // 26 + 1)}" for label in range(way)]
    meaningless, numbers = names.embed(letters), names.embed([str(label) for label in range(way)])
    all_texts = names.embed(domain.siglip.classes)

    def scores(learner: Learner, rows: Rows, support: np.ndarray, query: np.ndarray) -> np.ndarray:
        return FittedLearner.fit(learner, rows[support], labels)(rows[query]).scores

    for support, query in zip(episodes.support, episodes.query, strict=True):
        texts = all_texts[domain.siglip.labels[support].reshape(way, -1)[:, 0]]
        best = calibrate(joint_learner(ADAPT, paired=True, texts=texts), domain.best[support], labels)
        # Texts of zero give the same answers as none, and need no compilation of their own.
        others = np.zeros_like(texts), rng.permutation(meaningless), rng.permutation(numbers)
        yield [
            scores(ADAPT.learner, domain.whole, support, query),
            scores(ADAPT.learner, domain.fast, support, query),
            probabilities(best, domain.best[query]),
            *(
                scores(joint_learner(ADAPT, paired=True, texts=x), domain.best, support, query)
                for x in others
            ),
            probabilities(zero_shot(texts), Rows.of(domain.siglip.rows.views[query])),
        ]


def measure(domain: Domain, episodes: Episodes, names: ClassNames) -> list[float]:
    """Returns the accuracies in percent, and then the calibration errors."""
    scores = np.stack(list(each_episode(domain, episodes, names)), axis=1)  # [column, episode, query, way]
    answers = np.concatenate([scores.argmax(-1), logistic_regression(domain.siglip, episodes)[None]])
    right = answers == episodes.query_labels
    calibrated = (ACCURACIES.index(column) for column in ("best", "zero-shot"))
    errors = [calibration_error(scores[at].max(-1).ravel(), right[at].ravel()) for at in calibrated]
    return [*100 * right.mean((1, 2)), *errors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path, help="for each domain, a folder of class folders")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--classes", type=int, help="only the first few")
    parser.add_argument("--images", type=int, default=30, help="only the first few of each class")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--queries", type=int, default=15, help="of each class, at most")
    parser.add_argument("--episodes", type=int, default=40)
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the features")
    args = parser.parse_args()
    keep_freed_memory()

    default, siglip, names = opened(DEFAULT_BACKBONE), opened(TEXT_BACKBONE), ClassNames(TEXT_BACKBONE, {})
    figures = []
    for folder in args.data:
        domain = Domain.of(folder, default, siglip, args)
        figures.append([measure(domain, draw_episodes(domain.siglip, n, args), names) for n in args.shots])
    titles = [*(folder.name for folder in args.data), "Mean"]
    digits = [1] * len(ACCURACIES) + [3] * len(ERRORS)
    for shot, found in zip(args.shots, np.swapaxes(figures, 0, 1), strict=True):
        rows = [
            [title, *(f"{figure:.{places}f}" for figure, places in zip(row, digits, strict=True))]
            for title, row in zip(titles, [*found, found.mean(0)], strict=True)
        ]
        print(markdown_table([f"{shot}-shot", *ACCURACIES, *ERRORS], rows), end="\n\n")


if __name__ == "__main__":
    main()
