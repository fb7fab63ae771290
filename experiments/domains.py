"""Accuracy and seconds of any methods, by domain and backbone, beside scikit-learn's logistic regression.

    python -m experiments.domains domains/* --cache runs/domains [--methods proto adapt] [--trust]

All methods meet the same episodes of up to 10 ways. A domain with the two folders `support` and `queries`
draws each side of an episode from its own folder, and uses all of its classes. Seconds are CPU time for one
task of the last shot with its queries: "Embedding" is for the centre view, and compilation is spread over all
tasks. `--trust` instead measures what `predict` says about its own answers: its scores, "none of these", and
the labels that its report doubts.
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
from fsljax.core.columns import markdown_table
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
SIDES = "support", "queries"


def opened(source: str, image_size: int | None = None) -> Backbone:
    """Loads a backbone with the exactly central view that a classifier takes."""
    backbone = load_backbone(source, image_size)
    backbone.config = dataclasses.replace(backbone.config, crop_rounding="none")
    return backbone


def embedded(folder: Path, backbone: Backbone, method: str, args: argparse.Namespace) -> Features:
    """Returns the features of a domain for the method's views. Separate queries come after the support."""
    if not is_divided(folder):
        return embedded_folder(folder, backbone, method, args)
    support, queries = (embedded_folder(folder / side, backbone, method, args) for side in SIDES)
    if support.classes != queries.classes:
        raise SystemExit(f"The support and the queries of {folder} must have the same classes.")
    return Features(
        rows=support.rows.joined(queries.rows),
        labels=np.concatenate([support.labels, queries.labels]),
        classes=support.classes,
        origin={**queries.origin, "first_query": len(support.labels)},
    )


def is_divided(folder: Path) -> bool:
    return all((folder / side).is_dir() for side in SIDES)


def embedded_folder(folder: Path, backbone: Backbone, method: str, args: argparse.Namespace) -> Features:
    (whole,) = open_dataset(str(folder)).splits.values()
    rows = [np.flatnonzero(whole.labels == label)[: args.images] for label in range(len(whole.classes))]
    images = whole.take(np.concatenate(rows[: args.classes]))
    parsed = parse_method("proto" if method == SKLEARN else method)
    views, pixels = parsed.views, parsed.needs.pixels
    if not (views.exportable and parsed.asked_views.keys() <= {"name"}):
        raise SystemExit(f"Cannot measure {method}: the views must give one feature, and have no settings.")
    # `whole` without tiles is the centre view, in the same kind of bfloat16 as the other views.
    views = Whole(ordinary=np.inf) if type(views) is Center else views
    views = views.replace(precision=args.precision)
    extractor = Extractor(backbone, images, folder.name)
    made_from = json.dumps([extractor.origin, views.describe(), pixels]).encode()
    file = args.cache / f"{folder.name}-{hashlib.sha256(made_from).hexdigest()[:16]}.npz"
    if not file.exists():
        start, needs = time.process_time(), Needs(readouts=True, pixels=pixels)
        features = extractor.extract(views, needs=needs)
        cost = {"seconds": (time.process_time() - start) / len(images)}
        save_features(dataclasses.replace(features, origin={**features.origin, **cost}), file)
    return load_features(file)


def draw_episodes(features: Features, shot: int, args: argparse.Namespace) -> Episodes:
    labels, classes = features.labels, features.classes
    if (first_query := features.origin.get("first_query")) is None:
        queries = min(int(np.bincount(labels).min()) - max(args.shots), args.queries)
        way = min(len(classes), 10)
        return sample_episodes(labels, classes, way=way, shot=shot, queries=queries, count=args.episodes)
    rng = np.random.default_rng(0)

    def drawn(rows: np.ndarray, count: int) -> np.ndarray:
        """Returns `count` of `rows` for each episode and class."""
        members = [np.tile(rows[labels[rows] == label], (args.episodes, 1)) for label in range(len(classes))]
        return np.stack([rng.permuted(own, axis=1)[:, :count] for own in members], 1)

    support, query = np.split(np.arange(len(labels)), [first_query])
    if np.bincount(labels[support]).min() < shot:
        raise SystemExit(f"A class has fewer than {shot} photos in its support folder. Lower --shots.")
    queries = min(np.bincount(labels[query]).min(), args.queries)
    return Episodes.of(np.concatenate([drawn(support, shot), drawn(query, queries)], 2, dtype=np.int32), shot)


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
    backbone, found = opened(source, args.image_size), []
    for folder in args.data:
        features = embedded(folder, backbone, SKLEARN, args)
        drawn = [draw_episodes(features, shot, args) for shot in args.shots]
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
    rows = [
        [Path(source).name, domain, f"{seconds:.0f} s", *(cell.format(*own) for own in figures)]
        for source in args.backbones
        for domain, seconds, figures in measured(source, measure, methods, args)
    ]
    print(markdown_table(["Backbone", "Domain", "Embedding", *methods], rows))


if __name__ == "__main__":
    main()
