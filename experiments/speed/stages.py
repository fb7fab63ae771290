"""COS's clustering and whole evaluations, on synthetic images and features."""

import dataclasses
import io
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx
from PIL import Image

from fsljax.config import EvalConfig
from fsljax.config_files import load_config
from fsljax.core import sharding
from fsljax.data.dataset import ImageSet
from fsljax.data.survey import survey
from fsljax.evaluation import compare
from fsljax.features import Features
from fsljax.features.extract import Extractor
from fsljax.methods.kmeans import kmeans
from fsljax.models import Backbone, build_backbone
from fsljax.models.precision import computing_in, extraction_dtype

from .timing import Effort, Row, Side, installed, race


def photos(classes: int, each: int, size: tuple[int, int] = (500, 375)) -> ImageSet:
    """Makes JPEGs with detail at every scale. At the default size they take 100 kB, as ImageNet's do."""
    rng, files = np.random.default_rng(0), []
    for _ in range(16):
        layers = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in (4, 16, 64, 375)]
        pixels = np.mean([layer.resize(size) for layer in layers], axis=0).astype(np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=92)
        files.append(buffer.getvalue())
    numbers = range(classes * each)
    # Decoders ignore the last bytes, which keep the files from counting as copies of each other.
    records = [files[n % 16] + n.to_bytes(4) for n in numbers]
    images = ImageSet.build([str(n) for n in numbers], [str(n // each) for n in numbers], records)
    return survey(images, keep=False)


def bare_backbone(backbone: Backbone, batch: int, calls: int) -> Side:
    """Runs the backbone as extraction does, but on pixels that are on the device already."""
    (graph, state), size = nnx.split(backbone), backbone.config.image_size
    forward = jax.jit(lambda state, pixels: nnx.merge(graph, state)(pixels))
    pixels = jax.device_put(np.random.default_rng(0).random((batch, size, size, 3), np.float32))

    def run() -> None:
        with jax.default_matmul_precision("highest" if sharding.on_accelerator() else None):
            jax.block_until_ready([forward(state, pixels) for _ in range(calls)])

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
    bank = Features.of(vectors, np.zeros(len(vectors), int), ["base"])

    computing = computing_in(extraction_dtype("auto"), source.backbone)

    def measure(method: str, crops: int) -> Row:
        work = f"{episodes:,} 5-shot {method} episodes of {len(images):,} JPEGs"
        protocol = EvalConfig((method,), shots=(5,), episodes=episodes)
        bare = {"the bare backbone": bare_backbone(computing, batch, round(crops / batch))}
        return race(work, "crops", crops, lambda: compare(source, protocol, bank), bare, 1)

    yield measure("tcpr", len(images))
    yield measure("soc", 7 * len(images))
