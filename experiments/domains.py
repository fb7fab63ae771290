"""Accuracy and seconds of any methods, by domain and backbone, beside scikit-learn's logistic regression.

    python -m experiments.domains domains/* --cache runs/domains [--methods proto adapt] [--trust]

All methods meet the same episodes of up to 10 ways. Each sees the centre view, or `zooms` if those are its
views, and nothing is tiled. Seconds are CPU time for one task of the last shot with its queries: "Embedding"
is for the centre view, and compilation is spread over all tasks. `--trust` instead measures what `predict`
says about its own answers: its scores, "none of these", and the labels that its report doubts.
"""

import argparse
import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fsljax.classifier.calibration import CalibratedLearner, calibrate
from fsljax.classifier.review import suspects
from fsljax.cli.process import keep_freed_memory
from fsljax.data.episodes import Episodes, sample_episodes
from fsljax.data.sources import open_dataset
from fsljax.evaluation import evaluate, parse_method
from fsljax.evaluation.runner import accuracies
from fsljax.features import Features, load_features, save_features
from fsljax.features.bank import given_for
from fsljax.features.extract import Extractor
from fsljax.features.views import Center, Whole
from fsljax.learners import Learner, Needs
from fsljax.models import Backbone
from fsljax.runs import load_backbone

SKLEARN = "scikit-learn"


def embedded(folder: Path, backbone: Backbone, method: str, args: argparse.Namespace) -> Features:
    (whole,) = open_dataset(str(folder)).splits.values()
    rows = [np.flatnonzero(whole.labels == label)[: args.images] for label in range(len(whole.classes))]
    images = whole.take(np.concatenate(rows[: args.classes]))
    parsed = parse_method("proto" if method == SKLEARN else method)
    if not isinstance(parsed.views, Center) or parsed.asked_views.keys() - {"name"}:
        raise SystemExit(
            f"Cannot measure {method}: the views must be center, whole or zooms, with no settings."
        )
    kind, pixels = type(parsed.views) if isinstance(parsed.views, Whole) else Whole, parsed.needs.pixels
    extractor, views = (
        Extractor(backbone, images, folder.name),
        kind(ordinary=np.inf, precision=args.precision),
    )
    made_from = json.dumps([extractor.origin, views.describe(), pixels]).encode()
    file = args.cache / f"{folder.name}-{hashlib.sha256(made_from).hexdigest()[:16]}.npz"
    if not file.exists():
        start, needs = time.process_time(), Needs(readouts=True, pixels=pixels)
        features = extractor.extract(views, needs=needs)
        cost = {"seconds": (time.process_time() - start) / len(images)}
        save_features(dataclasses.replace(features, origin={**features.origin, **cost}), file)
    return load_features(file)


def logistic_regression(features: Features, episodes: Episodes) -> np.ndarray:
    """With scikit-learn's defaults, on the feature as the backbone gives it."""
    x, labels = np.asarray(features.rows.features), episodes.support_labels[0]
    pairs = zip(episodes.support, episodes.query, strict=True)
    return np.stack([LogisticRegression(max_iter=1000).fit(x[s], labels).predict(x[q]) for s, q in pairs])


def accuracy(method: str, features: Features, backbone: Backbone, drawn: Sequence[Episodes]) -> list[float]:
    """At each shot. At the last: the worst and best task, and the seconds that it adds to embedding."""
    found = []
    for episodes in drawn:
        start = time.process_time()
        if method == SKLEARN:
            predictions = logistic_regression(features, episodes)
        else:
            predictions = evaluate(parse_method(method), features, episodes, backbone=backbone)
        seconds = (time.process_time() - start) / len(episodes)
        found.append(accuracies(predictions, episodes))
    return [*(each.mean() for each in found), found[-1].min(), found[-1].max(), seconds]


def fit_of(learner: Learner, features: Features, rows: np.ndarray, labels: np.ndarray) -> CalibratedLearner:
    """Fits and calibrates as `predict` does. The labels are in ascending order, but may skip a class."""
    return calibrate(learner, features.rows[rows], np.unique(labels, return_inverse=True)[1])


def answered(learner: Learner, features: Features, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """The `score` that `predict` gives each query, and whether its answer is right."""
    fits = (fit_of(learner, features, rows, episodes.support_labels[0]) for rows in episodes.support)
    pairs = zip(fits, episodes.query, strict=True)
    scores = np.stack([fit.probabilities(fit.fitted(features.rows[rows]).scores) for fit, rows in pairs])
    return scores.max(-1).ravel(), (scores.argmax(-1) == episodes.query_labels).ravel()


def calibration_error(scores: np.ndarray, right: np.ndarray, bins: int = 15) -> float:
    places = np.minimum((scores * bins).astype(int), bins - 1)
    return np.abs(np.bincount(places, scores - right)).sum() / len(scores)


def trust(method: str, features: Features, backbone: Backbone, drawn: Sequence[Episodes]) -> list[float]:
    """The calibration error at each shot. At the last: the AUROC of strangers, and the percentages of sound
    photos that are called mislabelled, and of wrong labels that are found."""
    parsed, episodes = parse_method(method), drawn[-1]
    learner = parsed.bind(given_for(parsed.needs, None, backbone)).learner
    labels, asked, each = episodes.support_labels[0], episodes.query_labels[0], []
    for support, query in zip(episodes.support, episodes.query, strict=True):
        areas = []
        for stranger in range(episodes.way):
            fit = fit_of(learner, features, support[labels != stranger], labels[labels != stranger])
            familiarity = fit.familiarity(rows := features.rows[query], fit.fitted(rows))
            areas.append(roc_auc_score(asked != stranger, familiarity))
        accused = suspects(fit_of(learner, features, support, labels).held_out)
        # A photo of the second class takes the place of the first class's first.
        planted = np.r_[query[asked == 1][0], support[1:]]
        caught = any(row == 0 for row, *_ in suspects(fit_of(learner, features, planted, labels).held_out))
        each.append((np.mean(areas), 100 * len(accused) / len(support), 100 * caught))
    return [*(calibration_error(*answered(learner, features, e)) for e in drawn), *np.mean(each, 0)]


def measured(
    source: str, measure: Callable[..., list[float]], methods: Sequence[str], args: argparse.Namespace
) -> Iterator[tuple[str, float, np.ndarray]]:
    """For each domain and then their mean: the seconds to embed a task, and each method's figures."""
    backbone, found = load_backbone(source, args.image_size), []
    for folder in args.data:
        features = embedded(folder, backbone, SKLEARN, args)
        way, spare = min(len(features.classes), 10), np.bincount(features.labels).min() - max(args.shots)
        protocol = {"way": way, "queries": min(int(spare), args.queries), "count": args.episodes, "seed": 0}
        drawn = [
            sample_episodes(features.labels, features.classes, shot=shot, **protocol) for shot in args.shots
        ]
        own, images = (
            [embedded(folder, backbone, method, args) for method in methods],
            drawn[-1].indices[0].size,
        )
        figures = np.array([measure(*pair, backbone, drawn) for pair in zip(methods, own, strict=True)])
        if not args.trust:  # A method that looks more often pays for it.
            figures[:, -1] += [images * (x.origin["seconds"] - features.origin["seconds"]) for x in own]
        found.append((images * features.origin["seconds"], figures))
        yield folder.name, *found[-1]
    yield "Mean", np.mean([seconds for seconds, _ in found]), np.mean([figures for _, figures in found], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path, help="for each domain, a folder of class folders")
    parser.add_argument("--backbones", nargs="+", default=["facebook/dinov2-small"])
    parser.add_argument("--image-size", type=int, help="default: each backbone's own")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--methods", nargs="+", default=["proto", "adapt"])
    parser.add_argument("--classes", type=int, help="only the first few")
    parser.add_argument("--images", type=int, help="only the first few of each class")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--queries", type=int, default=15, help="of each class, at most")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--trust", action="store_true", help="measure scores, strangers and doubted labels")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the features")
    args = parser.parse_args()
    keep_freed_memory()

    def each(text: str) -> str:
        return " / ".join([text] * len(args.shots))

    shots = each("{}-shot").format(*args.shots)
    if args.trust:
        measure, methods, cell = trust, args.methods, each("{:.3f}") + ", {:.3f}, {:.1f} / {:.0f}"
        print(f"Calibration error at {shots}, AUROC of strangers, percent accused / caught.\n")
    else:
        measure, methods, cell = accuracy, [*args.methods, SKLEARN], each("{:.1f}")
        cell += " ({:.0f} to {:.0f}, +{:.2f} s)"
        print(f"Accuracy at {shots} (worst to best task, seconds that the method adds to embedding).\n")
    print(f"| Backbone | Domain | Embedding | {' | '.join(methods)} |\n|{'---|' * (3 + len(methods))}")
    for source in args.backbones:
        for domain, seconds, figures in measured(source, measure, methods, args):
            cells = " | ".join(cell.format(*own) for own in figures)
            print(f"| {Path(source).name} | {domain} | {seconds:.0f} s | {cells} |", flush=True)


if __name__ == "__main__":
    main()
