"""Times TCPR and cosine prototypes against PyTorch, on synthetic features.

    python experiments/benchmark_tcpr.py                  # miniImageNet's bank: 38,400 x 640
    python experiments/benchmark_tcpr.py --bank 448695    # tieredImageNet's: fsljax alone, with peak memory

The baselines need torch. The prototype rows also need pandas, tqdm and `pip install --no-deps easyfsl`.
Speed does not depend on what the features show; the accuracies only check that both sides do the same work.
"""

import argparse
import importlib.util
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import jax
import numpy as np

from fsljax.methods.cosine_head import cosine_head_scores
from fsljax.methods.prototypes import prototype_scores
from fsljax.methods.tcpr import remove_projection, task_centroid

WAY, QUERIES, DIM, K = 5, 15, 640, 10_000
NOVEL_CLASSES, CLASS_SIZE = 20, 600
CHUNK = {"tcpr": 250, "proto": 20}


def synthetic_features(images: int, seed: int) -> np.ndarray:
    """Non-negative features, like a ReLU network's, in consecutive classes of 600."""
    rng = np.random.default_rng(seed)
    features = np.empty((images, DIM), np.float32)
    for first in range(0, images, CLASS_SIZE):
        rows = features[first : first + CLASS_SIZE]
        rows[:] = np.maximum(rng.standard_normal(rows.shape, np.float32) + rng.normal(0, 0.3, DIM), 0)
    return features


def sample_episodes(count: int, shot: int) -> np.ndarray:
    """Image indices [episode, way, shot + queries], support first."""
    rng = np.random.default_rng(shot)
    classes = rng.random((count, NOVEL_CLASSES)).argsort(axis=1)[:, :WAY]
    # Floyd's algorithm draws a subset without touching the rest of the class; a shuffle then orders it.
    images = np.empty((shot + QUERIES, count, WAY), np.int32)
    for i, top in enumerate(range(CLASS_SIZE - len(images), CLASS_SIZE)):
        draw = rng.integers(0, top + 1, (count, WAY), np.int32)
        images[i] = np.where((images[:i] == draw).any(axis=0), top, draw)
    return classes[..., None] * CLASS_SIZE + rng.permuted(images.transpose(1, 2, 0), axis=2)


def torch_tcpr(features: np.ndarray, base: np.ndarray, episodes: np.ndarray, shot: int) -> tuple[float, float]:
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
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    start = time.perf_counter()
    accuracy = evaluate(PrototypicalNetworks(feature_normalization=2), loader, device="cpu", use_tqdm=False)
    return (time.perf_counter() - start) / count, accuracy


@partial(jax.jit, static_argnames="method")
def chunk_accuracies(
    method: str, features: jax.Array, base: jax.Array, episodes: jax.Array, keys: jax.Array
) -> jax.Array:
    def episode(indices: jax.Array, key: jax.Array) -> jax.Array:
        support, query = features[indices[:, :-QUERIES]], features[indices[:, -QUERIES:].ravel()]
        if method == "tcpr":
            centroid = task_centroid(support.reshape(-1, DIM), base, k=K)
            support, query = remove_projection(support, centroid), remove_projection(query, centroid)
            scores = cosine_head_scores(support, query, key)
        else:
            scores = prototype_scores(support, query)
        return (scores.argmax(axis=1) == np.arange(WAY).repeat(QUERIES)).mean()

    return jax.vmap(episode)(episodes, keys)


def ours(method: str, features: jax.Array, base: jax.Array, count: int, shot: int) -> np.ndarray:
    """Samples `count` episodes and returns each one's accuracy."""
    chunks = np.resize(np.arange(count), (-(-count // CHUNK[method]), CHUNK[method]))
    episodes, keys = sample_episodes(count, shot), np.asarray(jax.random.split(jax.random.PRNGKey(0), count))
    results = [chunk_accuracies(method, features, base, episodes[chunk], keys[chunk]) for chunk in chunks]
    return np.concatenate(results)[:count]
