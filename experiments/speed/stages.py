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
from fsljax.models import Backbone, BackboneConfig, build_backbone

from .timing import Effort, Row, Side, installed, race, seconds


def photos(classes: int, each: int) -> ImageSet:
    """JPEGs of 500 × 375 with detail at every scale, about 100 kB as ImageNet's are. They stay encoded."""
    rng, files = np.random.default_rng(0), []
    for _ in range(16):
        layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (4, 16, 64, 375)]
        pixels = np.mean([layer.resize((500, 375)) for layer in layers], axis=0).astype(np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=92)
        files.append(buffer.getvalue())
    numbers = range(classes * each)
    # Decoders ignore the last bytes, which keep the files from counting as copies of each other.
    records = [files[n % 16] + n.to_bytes(4) for n in numbers]
    images = ImageSet.build([str(n) for n in numbers], [str(n // each) for n in numbers], records)
    return survey(images, keep=False)


def bare_backbone(backbone: Backbone, batch: int, calls: int) -> Side:
    """Inference in full float32, as features are made, on pixels that are on the device already."""
    (graph, state), size = nnx.split(backbone), backbone.config.image_size
    forward = jax.jit(lambda state, pixels: nnx.merge(graph, state)(pixels))
    pixels = jax.device_put(np.random.default_rng(0).random((batch, size, size, 3), np.float32))

    def run() -> None:
        with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
            jax.block_until_ready([forward(state, pixels) for _ in range(calls)])

    return run


def input_pipeline(effort: Effort) -> Iterator[Row]:
    config, images = load_config("cosoc:paper"), photos(1, effort.pick(4, 256, 64))
    config.pretrain.batch_size = len(images)
    batches, steps = training_batches(images, config.pretrain, config.backbone, 0), itertools.count()
    batch = jax.device_put(batches[0])
    on_device = jax.jit(
        lambda batch: augment(batch.pixels, batch.zoom, jax.random.key(0), config.pretrain.augment)
    )
    share = min(seconds(lambda: on_device(batch).block_until_ready()) for _ in range(3)) / len(images)
    work = f"Exemplar's views of 500 × 375 JPEGs, one core, plus {1e3 * share:.2g} ms an image on the device"
    theirs = {"torchvision": _torchvision(images, config.backbone) if installed("torchvision") else None}
    row = race(work, "images", len(images), lambda: batches[next(steps)], theirs, effort.rounds)
    yield dataclasses.replace(row, compile_seconds=None)


def _torchvision(images: ImageSet, backbone: BackboneConfig) -> Side:
    """The recipe of COSOC's authors, who jitter and blur the original."""
    import torch
    from torchvision import transforms as T

    torch.set_num_threads(1)  # As in a DataLoader's worker.
    jitter = T.RandomApply([T.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.3)
    blur = T.RandomApply([T.GaussianBlur(3, (1, 2))], 0.2)
    finish = T.RandomResizedCrop(backbone.image_size), T.ToTensor(), T.Normalize(backbone.mean, backbone.std)
    recipe = T.Compose([jitter, T.RandomGrayscale(0.2), T.RandomHorizontalFlip(), blur, *finish])

    def run() -> None:
        opened = (Image.open(io.BytesIO(images.records[n])).convert("RGB") for n in range(len(images)))
        torch.stack([recipe(image) for image in opened for _ in range(2)])

    return run


def clustering(effort: Effort) -> Iterator[Row]:
    # A class of 600 images with 31 crops. Crops vary along a few dozen directions and form no clean clusters.
    rng, images = np.random.default_rng(0), effort.pick(4, 600, 600)
    latent = (rng.normal(size=(images, 1, 48)) + rng.normal(size=(images, 31, 48))) / np.arange(1, 49) ** 0.7
    points = latent.reshape(-1, 48) @ rng.normal(size=(48, 640))
    points = np.maximum(points + rng.normal(0, 0.3, points.shape), 0)
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)
    inertia = {}

    def ours() -> None:
        inertia["ours"] = float(kmeans(points, jax.random.key(0), clusters=5).inertia)

    def theirs() -> None:
        from sklearn.cluster import KMeans

        inertia["theirs"] = KMeans(5, n_init=10, random_state=0).fit(points).inertia_

    rivals = {"scikit-learn on the CPU": theirs if installed("sklearn") else None}
    work = f"k-means of {len(points):,} × 640, 10 restarts"
    row = race(work, "classes", 1, ours, rivals, min(effort.rounds, 3))
    if "theirs" in inertia:
        row = dataclasses.replace(
            row, work=f"{work}, to {inertia['ours'] / inertia['theirs']:.3f} of their inertia"
        )
    yield row


def evaluations(effort: Effort) -> Iterator[Row]:
    """On a CPU there are 100 images for miniImageNet's 12,000, so the episodes weigh far more."""
    images, config = photos(*effort.pick((5, 20), (5, 20), (20, 600))), load_config("cosoc:paper").backbone
    if effort.tiny:
        config.widths, config.image_size = (8,), 16
    source, batch = Extractor(build_backbone(config), images), effort.pick(16, 16, 297)
    episodes, base = effort.pick((4, 100), (2000, 38_400), (2000, 38_400))
    vectors = np.random.default_rng(0).random((base, 1, source.dim), np.float32)
    bank = Features(vectors, np.zeros(len(vectors), int), ["base"])

    def measure(method: str, crops: int) -> Row:
        work = f"{episodes:,} 5-shot {method} episodes of {len(images):,} JPEGs"
        protocol = EvalConfig((method,), shots=(5,), episodes=episodes)
        bare = {"the bare backbone": bare_backbone(source.backbone, batch, round(crops / batch))}
        return race(work, "crops", crops, lambda: compare(source, protocol, bank), bare, 1)

    yield measure("tcpr", len(images))
    yield measure("soc", 7 * len(images))
