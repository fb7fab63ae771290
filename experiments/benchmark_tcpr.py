"""Times TCPR and cosine prototypes against PyTorch, on synthetic features.

    python experiments/benchmark_tcpr.py                  # miniImageNet's bank: 38,400 x 640
    python experiments/benchmark_tcpr.py --bank 448695    # tieredImageNet's: fsljax alone, both sizes

The baselines need torch. The prototype rows also need pandas, tqdm and `pip install --no-deps easyfsl`.
Speed does not depend on what the features show; the accuracies only check that both sides do the same work.
"""

import argparse
import importlib.util
import resource
import sys
import time
from unittest import mock

import numpy as np

from fsljax.data.episodes import Episodes, sample_episodes
from fsljax.evaluation import evaluate, parse_method
from fsljax.features import Features

WAY, QUERIES, DIM, K, MINI_BANK = 5, 15, 640, 10_000, 38_400
NOVEL_CLASSES, CLASS_SIZE = 20, 600


def synthetic_features(images: int, seed: int) -> np.ndarray:
    """Non-negative features, like a ReLU network's, in consecutive classes of 600."""
    rng = np.random.default_rng(seed)
    features = np.empty((images, DIM), np.float32)
    for first in range(0, images, CLASS_SIZE):
        rows = features[first : first + CLASS_SIZE]
        rows[:] = np.maximum(rng.standard_normal(rows.shape, np.float32) + rng.normal(0, 0.3, DIM), 0)
    return features


def labelled(vectors: np.ndarray) -> Features:
    labels = np.arange(len(vectors)) // CLASS_SIZE
    return Features.of(vectors[:, None], labels, [str(label) for label in range(labels[-1] + 1)])


def draw(novel: Features, count: int, shot: int) -> Episodes:
    return sample_episodes(novel.labels, novel.classes, way=WAY, shot=shot, queries=QUERIES, count=count)


def torch_tcpr(
    features: np.ndarray, base: np.ndarray, episodes: np.ndarray, shot: int
) -> tuple[float, float]:
    """The baseline: seconds an episode and accuracy of a plain PyTorch loop, the bank normalised once."""
    import torch
    import torch.nn.functional as F

    torch.manual_seed(0)
    novel, bank = torch.from_numpy(features), F.normalize(torch.from_numpy(base), dim=1)
    labels = torch.arange(WAY).repeat_interleave(shot)
    truth = torch.arange(WAY).repeat_interleave(QUERIES)

    def episode(indices: np.ndarray) -> float:
        support = F.normalize(novel[indices[:, :shot].ravel()], dim=1)
        query = F.normalize(novel[indices[:, shot:].ravel()], dim=1)
        cosine, nearest = (bank @ F.normalize(support.mean(dim=0), dim=0)).topk(K)
        weight = cosine.sqrt()
        centroid = F.normalize(weight / weight.sum() @ bank[nearest], dim=0)
        support = F.normalize(support - torch.outer(support @ centroid, centroid), dim=1)
        query = F.normalize(query - torch.outer(query @ centroid, centroid), dim=1)

        head = torch.empty(WAY, DIM).uniform_(-(DIM**-0.5), DIM**-0.5).requires_grad_()
        optimizer = torch.optim.SGD([head], lr=0.01, momentum=0.9, dampening=0.9, weight_decay=1e-3)
        for _ in range(100):
            for batch in torch.randperm(WAY * shot).split(4):
                optimizer.zero_grad()
                F.cross_entropy(5 * support[batch] @ F.normalize(head, dim=1).T, labels[batch]).backward()
                optimizer.step()
        return ((query @ F.normalize(head, dim=1).T).argmax(dim=1) == truth).float().mean().item()

    episode(episodes[0])  # Its first optimiser makes torch import for seconds.
    start = time.perf_counter()
    accuracy = np.mean([episode(indices) for indices in episodes])
    return (time.perf_counter() - start) / len(episodes), float(accuracy)


def easyfsl_prototypes(features: np.ndarray, count: int, shot: int) -> tuple[float, float]:
    """Seconds an episode and accuracy of easyfsl's own dataset, sampler, classifier and loop."""
    import torch

    # easyfsl imports torchvision for images and backbones. Evaluating features calls none of it.
    for name in ("", ".datasets", ".models", ".models.resnet"):
        sys.modules.setdefault(f"torchvision{name}", mock.MagicMock())
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.samplers import TaskSampler
    from easyfsl.utils import evaluate

    dataset = FeaturesDataset.from_dict(dict(enumerate(features.reshape(NOVEL_CLASSES, CLASS_SIZE, DIM))))
    # The sampler passes its base class an argument that torch ignored, and has since removed.
    with mock.patch.object(torch.utils.data.Sampler, "__init__", lambda self, data_source: None):
        sampler = TaskSampler(dataset, n_way=WAY, n_shot=shot, n_query=QUERIES, n_tasks=count)
    loader = torch.utils.data.DataLoader(
        dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn
    )
    start = time.perf_counter()
    accuracy = evaluate(PrototypicalNetworks(feature_normalization=2), loader, device="cpu", use_tqdm=False)
    return (time.perf_counter() - start) / count, accuracy


def ours(
    method: str, novel: Features, bank: Features | None, count: int, shot: int
) -> tuple[float, np.ndarray]:
    """Seconds an episode, sampling included and compilation not, and each episode's accuracy."""
    evaluate(parse_method(method), novel, draw(novel, count, shot), bank)
    start = time.perf_counter()
    predictions = evaluate(parse_method(method), novel, episodes := draw(novel, count, shot), bank)
    return (time.perf_counter() - start) / count, (predictions == episodes.query_labels).mean(axis=1)


def against_pytorch(novel: Features, count: int, loop_count: int) -> None:
    bank = labelled(synthetic_features(MINI_BANK, seed=0))
    features, base = novel.vectors[:, 0], bank.vectors[:, 0]
    print(f"fsljax runs {count:,} episodes. The PyTorch loop runs the first {loop_count}, and the accuracies")
    print("beside it are on those. easyfsl samples its own episodes. Compilation is not counted.\n")
    print("| Method | Shot | fsljax, ms an episode | Baseline | ms an episode | Ratio | Accuracies, % |")
    print("|---|---|---|---|---|---|---|")

    def row(
        method: str, shot: int, time: float, accuracy: float, name: str, theirs: tuple[float, float]
    ) -> None:
        times = f"{1e3 * time:.3f} | {name} | {1e3 * theirs[0]:.2f} | {theirs[0] / time:.0f}"
        print(f"| {method} | {shot} | {times} | {100 * accuracy:.1f} / {100 * theirs[1]:.1f} |", flush=True)

    for shot in 1, 5:
        seconds, accuracies = ours(f"tcpr:k={K}", novel, bank, count, shot)
        theirs = torch_tcpr(features, base, draw(novel, loop_count, shot).indices, shot)
        row("tcpr", shot, seconds, accuracies[:loop_count].mean(), "PyTorch loop", theirs)
    if importlib.util.find_spec("easyfsl") is None:
        print("\neasyfsl is not installed, so prototypes were not timed.")
        return
    for shot in 1, 5:
        seconds, accuracies = ours("proto", novel, None, count, shot)
        row("proto", shot, seconds, accuracies.mean(), "easyfsl", easyfsl_prototypes(features, count, shot))


def by_bank_size(novel: Features, size: int, count: int) -> None:
    print(f"TCPR with the trained head, {count:,} 5-shot episodes. Compilation is not counted.\n")
    print("| Bank | ms an episode | ns an episode and base feature | Peak memory so far, GB |")
    print("|---|---|---|---|")
    for images in sorted([MINI_BANK, size]):
        seconds, _ = ours(f"tcpr:k={K}", novel, labelled(synthetic_features(images, seed=0)), count, 5)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e9 if sys.platform == "darwin" else 1e9 / 1024
        )
        print(f"| {images:,} | {1e3 * seconds:.2f} | {1e9 * seconds / images:.1f} | {peak:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bank", type=int, help="time fsljax alone with a bank of this many features")
    parser.add_argument("--episodes", type=int, help="default: 2,000, or 500 with --bank")
    parser.add_argument("--loop-episodes", type=int, default=40, help="for the PyTorch loop")
    args = parser.parse_args()
    novel = labelled(synthetic_features(NOVEL_CLASSES * CLASS_SIZE, seed=1))
    if args.bank:
        by_bank_size(novel, args.bank, args.episodes or 500)
    else:
        count = args.episodes or 2000
        against_pytorch(novel, count, min(args.loop_episodes, count))


if __name__ == "__main__":
    main()
