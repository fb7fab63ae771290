"""Compares backbones, input sizes and views for `fsljax predict`, with what each costs a photo.

    python experiments/choose_default.py birds20 --classes 10 --images 24 --cache runs/default

Only the first classes and images in sorted order are used, so that the other classes stay unseen by the
choice. Every episode has all of those classes. domains.py compares the classifiers.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from fsljax.classifier.calibration import calibrate
from fsljax.cli.process import keep_freed_memory
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import sample_episodes
from fsljax.data.sources import open_dataset
from fsljax.data.survey import fingerprint, survey
from fsljax.evaluation import evaluate, mean_and_interval, parse_method
from fsljax.evaluation.runner import accuracies
from fsljax.features import Features, load_features, save_features
from fsljax.features.embed import Embedder
from fsljax.runs import load_backbone

DINO = "facebook/dinov2-small"
CENTER = ("proto",)
CANDIDATES = (
    ("timm/resnet18.a1_in1k", 224, CENTER),
    ("timm/resnet50.a1_in1k", 224, CENTER),
    (DINO, 112, CENTER),
    (DINO, 168, CENTER),
    (DINO, 224, CENTER),
    (DINO, 112, ("multicrop", "soc")),
    (DINO, 336, CENTER),
)


def embedded(images: ImageSet, source: str, size: int, method: str, cache: Path) -> Features:
    """With `predict`'s fixed boxes. The CPU time leaves out compilation."""
    views = parse_method(method).views
    file = cache / f"{fingerprint(images)}-{Path(source).name}-{size}-{views.name}.npz"
    if not file.exists():
        embed = Embedder(load_backbone(source, size))
        views(embed, images.take(np.arange(1)), None)
        start = time.process_time()
        vectors = views(embed, images, None).views
        cost = {"milliseconds": 1000 * (time.process_time() - start) / len(images)}
        save_features(Features.of(vectors, images.labels, images.classes, origin=cost), file)
    return load_features(file)


def confidence(features: Features, indices: np.ndarray, shot: int) -> tuple[float, float]:
    """The mean `score` that `predict` gives in one episode, and the share of its answers that are right."""
    support, query = indices[:, :shot].ravel(), indices[:, shot:].ravel()
    classes = np.arange(len(indices))
    calibrated = calibrate(parse_method("proto").learner, features.rows[support], classes.repeat(shot))
    scores = calibrated.probabilities(calibrated.fitted(features.rows[query]).scores)
    return scores.max(1).mean(), (scores.argmax(1) == classes.repeat(indices.shape[1] - shot)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class folders")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--images", type=int, default=24, help="of each class")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--candidates", type=int, default=len(CANDIDATES), help="only the first few")
    parser.add_argument("--scores", action="store_true", help="compare scores with accuracy instead")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the features")
    args = parser.parse_args()
    keep_freed_memory()

    (whole,) = open_dataset(str(args.data)).splits.values()
    rows = [np.flatnonzero(whole.labels == label)[: args.images] for label in range(args.classes)]
    images = survey(whole.take(np.concatenate(rows)))
    protocol = {"way": args.classes, "queries": args.images - 5, "count": args.episodes, "seed": 0}
    episodes = [sample_episodes(images.labels, images.classes, shot=shot, **protocol) for shot in (1, 5)]
    if args.scores:
        for source in DINO, CANDIDATES[0][0]:
            features = embedded(images, source, 224, "proto", args.cache / args.data.name)
            for each in episodes:
                score, right = np.mean([confidence(features, e, each.shot) for e in each.indices], axis=0)
                print(f"{source}, {each.shot}-shot: mean score {score:.2f}, accuracy {right:.2f}")
        return
    print("| Backbone | px | Method | CPU ms a photo | 1-shot | 5-shot |\n|---|---|---|---|---|---|")
    for source, size, methods in CANDIDATES[: args.candidates]:
        features = embedded(images, source, size, methods[0], args.cache / args.data.name)
        for method in methods:
            results = (accuracies(evaluate(parse_method(method), features, each), each) for each in episodes)
            cells = " | ".join("{:.1f} ± {:.1f}".format(*mean_and_interval(result)) for result in results)
            print(
                f"| {source} | {size} | {method} | {features.origin['milliseconds']:.0f} | {cells} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
