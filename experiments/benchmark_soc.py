"""Times the SOC head against a vectorised PyTorch version, on synthetic features.

    python experiments/benchmark_soc.py

It needs torch, and fails if the two disagree. Both sides gather each episode from cached features.
"""

import argparse
import resource
import sys
import time

import jax
import numpy as np
import torch
import torch.nn.functional as F

from fsljax.data.episodes import Episodes, sample_episodes
from fsljax.evaluation import evaluate, parse_method
from fsljax.features import Features
from fsljax.methods import soc_scores

WAY, QUERIES, CROPS, DIM = 5, 15, 7, 640
CLASSES, CLASS_SIZE = 20, 600  # miniImageNet's test split
ALPHA = BETA = 0.8


def synthetic_features() -> Features:
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((CLASSES, CLASS_SIZE, CROPS, DIM), np.float32)
    vectors += 0.2 * rng.standard_normal((CLASSES, 1, 1, DIM), np.float32)
    labels = np.arange(CLASSES).repeat(CLASS_SIZE)
    return Features.of(vectors.reshape(-1, CROPS, DIM), labels, [str(label) for label in range(CLASSES)])


def torch_soc(support: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """The baseline: one episode from the table of cosines, all its classes and queries at once."""
    way, shot, crop, _ = support.shape
    support, query = F.normalize(support, dim=-1), F.normalize(query, dim=-1)
    if shot == 1:
        omega = support[:, 0]
    else:
        flat = support.flatten(1, 2)
        cosines = (flat @ flat.mT).view(way, shot, crop, shot, crop)
        # One axis an image, each added in turn so that most sums are small.
        total = torch.zeros(way, crop)
        for j in range(1, shot):
            total = total[..., None]
            for i in range(j):
                total = total + cosines[:, i, :, j].view(way, *[1] * i, crop, *[1] * (j - i - 1), crop)
        classes, rounds = torch.arange(way), []
        for _ in range(crop):
            picks = torch.unravel_index(total.flatten(1).argmax(dim=1), (crop,) * shot)
            rounds.append(support[classes[:, None], torch.arange(shot), torch.stack(picks, dim=1)].sum(dim=1))
            for image, pick in enumerate(picks):
                total.movedim(image + 1, 1)[classes, pick] = -torch.inf
        omega = F.normalize(torch.stack(rounds, dim=1), dim=-1) * ALPHA ** torch.arange(crop)[:, None]

    table = torch.einsum("wjd,qid->qwji", omega, query).reshape(-1, crop, crop)
    pairs, scores = torch.arange(len(table)), torch.zeros(len(table))
    for turn in range(crop):
        value, index = table.flatten(1).max(dim=1)
        scores += BETA**turn * value
        table[pairs, index // crop] = -torch.inf
        table[pairs, :, index % crop] = -torch.inf
    return scores.view(-1, way)


def draw(features: Features, count: int, shot: int) -> Episodes:
    return sample_episodes(
        features.labels, features.classes, way=WAY, shot=shot, queries=QUERIES, count=count
    )


def gather(vectors: torch.Tensor, indices: np.ndarray, shot: int) -> tuple[torch.Tensor, torch.Tensor]:
    rows = torch.from_numpy(indices)
    support = vectors.index_select(0, rows[:, :shot].ravel()).unflatten(0, (WAY, shot))
    return support, vectors.index_select(0, rows[:, shot:].ravel())


def compare(features: Features, count: int, shot: int) -> str:
    episodes, vectors = draw(features, count, shot), torch.from_numpy(features.vectors)
    first = gather(vectors, episodes.indices[0], shot)
    np.testing.assert_allclose(soc_scores(*(x.numpy() for x in first)), torch_soc(*first), atol=1e-5)
    evaluate(parse_method("soc"), features, episodes)  # Compiles.

    start = time.perf_counter()
    ours = evaluate(parse_method("soc"), features, episodes)
    middle = time.perf_counter()
    with torch.inference_mode():
        theirs = [torch_soc(*gather(vectors, indices, shot)).argmax(dim=1) for indices in episodes.indices]
    our_time, their_time = (1e3 * span / count for span in (middle - start, time.perf_counter() - middle))

    same = (ours.ravel() == np.ravel(theirs)).mean()
    assert same > 0.999, f"Only {same:.2%} of the predictions agree."  # Rounding can break a near tie.
    return f"| {shot} | {our_time:.2f} | {their_time:.2f} | {their_time / our_time:.1f} | {same:.3%} |"


def long_run(features: Features, count: int) -> str:
    compiled = []

    def listen(event: str, seconds: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.append(seconds)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    start = time.perf_counter()
    evaluate(parse_method("soc"), features, draw(features, count, 5))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )
    return (
        f"{count:,} 5-shot episodes took {seconds:.1f} s, with {len(compiled)} compilation(s) of "
        f"{sum(compiled):.1f} s. Peak memory: {peak:.2f} GB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--episodes", type=int, default=2000, help="for the comparison")
    parser.add_argument("--long", type=int, default=10_000, help="episodes for the check of memory")
    args = parser.parse_args()
    features = synthetic_features()
    memory = long_run(features, args.long)  # First, or the peak would be that of PyTorch's loop.
    print(
        f"{WAY}-way, {QUERIES} queries a class, {CROPS} crops, {DIM}-d, {args.episodes:,} episodes.", end=" "
    )
    print("Compilation is not counted.\n")
    print("| Shot | fsljax, ms an episode | PyTorch, ms an episode | Ratio | Same predictions |")
    print("|---|---|---|---|---|")
    for shot in 1, 5:
        print(compare(features, args.episodes, shot), flush=True)
    print("\n" + memory)


if __name__ == "__main__":
    main()
