"""The input pipeline, COS's clustering and whole evaluations, on synthetic images and features."""

import dataclasses
import io
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx
from PIL import Image

from fsljax.config import EvalConfig
from fsljax.config_files import load_config
from fsljax.core import sharding
from fsljax.data.augment import augment
from fsljax.data.batches import training_batches
from fsljax.data.dataset import ImageSet
from fsljax.data.survey import survey
from fsljax.evaluation import compare
from fsljax.features import Features
from fsljax.features.extract import Extractor
from fsljax.methods.kmeans import kmeans
from fsljax.models import build_backbone

from .timing import Row, race, seconds


def photos(classes: int, each: int) -> ImageSet:
    """JPEGs of 500 × 375 with detail at every scale, about 100 kB as ImageNet's are. They stay encoded."""
    rng, files = np.random.default_rng(0), []
    for _ in range(16):
        layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (4, 16, 64, 375)]
        pixels = np.mean([layer.resize((500, 375)) for layer in layers], axis=0).astype(np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=92)
        files.append(buffer.getvalue())
    numbers = range(classes * each)
    images = ImageSet.build(
        [str(n) for n in numbers], [str(n // each) for n in numbers], [files[n % 16] for n in numbers]
    )
    return survey(images, keep=False)


def input_pipeline(rounds: int) -> Iterator[Row]:
    import torch
    from torchvision import transforms as T

    config, images = load_config("cosoc:paper"), photos(1, 256)
    batches, steps = training_batches(images, config.pretrain, config.backbone, 0), itertools.count()
    jitter = T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.3)
    blur = T.RandomApply([T.GaussianBlur(3, (1, 2))], 0.2)
    finish = T.RandomResizedCrop(84), T.ToTensor(), T.Normalize(config.backbone.mean, config.backbone.std)
    recipe = T.Compose([jitter, T.RandomGrayscale(0.2), T.RandomHorizontalFlip(), blur, *finish])

    def theirs() -> None:
        opened = (Image.open(io.BytesIO(images.records[n])).convert("RGB") for n in range(len(images)))
        torch.stack([recipe(image) for image in opened for _ in range(2)])

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in a DataLoader's worker.
    work = "Exemplar's two views of 500 × 375 JPEGs, one core"
    row = race(work, "images", len(images), lambda: batches[next(steps)], {"torchvision": theirs}, rounds)
    torch.set_num_threads(threads)
    batch = jax.device_put(batches[0])
    on_device = jax.jit(
        lambda batch: augment(batch.pixels, batch.zoom, jax.random.key(0), config.pretrain.augment)
    )
    share = min(seconds(lambda: on_device(batch).block_until_ready()) for _ in range(3)) / len(images)
    yield dataclasses.replace(row, compile_seconds=0, note=f"and {1e3 * share:.2f} ms an image on the device")


def clustering(rounds: int) -> Iterator[Row]:
    from sklearn.cluster import KMeans

    # 600 images of 31 crops. Crops vary along a few dozen directions and form no clean clusters.
    rng = np.random.default_rng(0)
    latent = (rng.normal(size=(600, 1, 48)) + rng.normal(size=(600, 31, 48))) / np.arange(1, 49) ** 0.7
    points = np.maximum(
        latent.reshape(-1, 48) @ rng.normal(size=(48, 640)) + rng.normal(0, 0.3, (18_600, 640)), 0
    )
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    inertia = {}

    def ours() -> None:
        inertia["ours"] = float(kmeans(points, jax.random.key(0), clusters=5).inertia)

    def theirs() -> None:
        inertia["theirs"] = KMeans(5, n_init=10, random_state=0).fit(points).inertia_

    row = race("k-means, 18,600 × 640, 10 restarts", "classes", 1, ours, {"scikit-learn": theirs}, rounds)
    yield dataclasses.replace(row, note=f"inertia {inertia['ours'] / inertia['theirs']:.4f} of theirs")


def evaluations(rounds: int) -> Iterator[Row]:
    """On a CPU there are 100 images for miniImageNet's 12,000, so the episodes weigh far more."""
    images = photos(20, 600) if sharding.on_accelerator() else photos(5, 20)
    source = Extractor(build_backbone(load_config("cosoc:paper").backbone), images)
    graph, state = nnx.split(source.backbone)
    forward = jax.jit(lambda state, pixels: nnx.merge(graph, state)(pixels))
    pixels = jax.device_put(np.ones((297 if sharding.on_accelerator() else 16, 84, 84, 3), np.float32))
    vectors = np.random.default_rng(0).random((38_400, 1, 640), np.float32)
    bank = Features(vectors, np.zeros(len(vectors), int), ["base"])

    def measure(method: str, crops: int) -> Row:
        def bare() -> None:
            with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
                jax.block_until_ready([forward(state, pixels) for _ in range(round(crops / len(pixels)))])

        work, protocol = (
            f"2,000 5-shot {method} episodes of {len(images):,} JPEGs",
            EvalConfig((method,), shots=(5,)),
        )
        return race(work, "crops", crops, lambda: compare(source, protocol, bank), {"bare backbone": bare}, 1)

    yield measure("soc", 7 * len(images))
    yield measure("tcpr", len(images))
