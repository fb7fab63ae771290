"""What a validation or an evaluation will cost, from a sample of its images and of its episodes."""

import dataclasses
import math

import numpy as np
from etils import epath

from fsljax.config import EvalConfig, Precision
from fsljax.core import storage
from fsljax.data.benchmark import Benchmark
from fsljax.evaluation.compare import compare
from fsljax.evaluation.datasets import Opener
from fsljax.features.extract import Extractor
from fsljax.models import Backbone
from fsljax.pipeline.measure import Cost, grown, timed


def project_evaluation(
    protocol: EvalConfig, data: Benchmark, backbone: Backbone, cache: epath.Path, precision: Precision
) -> tuple[Cost, float, float]:
    """Its cost, the bytes of its features, and the first method's accuracy on the sample.

    The same comparison is made twice. The second finds its features in `cache`, so embedding is the
    difference between them.
    """
    target = Opener(backbone, None, {}).target(data, protocol)
    assert isinstance(target.source, Extractor)
    images, each = target.source.images, max(protocol.shots) + protocol.queries
    once, accuracies = dataclasses.replace(protocol, repeats=1, disjoint=False), []

    def part(whole: object, classes: int, rows: int, name: str) -> Extractor | None:
        """The first images of the first classes, without copies, which cannot share an episode."""
        if not isinstance(whole, Extractor):
            return None
        distinct = np.sort(np.unique(np.asarray(whole.images.digests), return_index=True)[1])
        labels = whole.images.labels[distinct]
        chosen = distinct[(labels < classes) & (np.arange(len(labels)) - labels.searchsorted(labels) < rows)]
        sampled = whole.images.take(chosen)
        return Extractor(backbone, sampled, f"a sample of {whole.name}", cache / name, precision)

    def sample(size: int) -> list[Extractor | None]:
        """About `size` episodes' worth of images, from more classes or else from more of each."""
        classes = min(size * protocol.way, len(images.classes))
        rows = each * size * protocol.way // classes
        return [
            part(whole, classes, rows, str(size)) for whole in (target.source, target.base, target.validation)
        ]

    def run(size: int, episodes: int) -> Cost:
        source, base, validation = sample(size)
        assert source
        short = dataclasses.replace(once, episodes=max(episodes, 2))
        return timed(lambda: accuracies.append(compare(source, short, base, validation)[0].accuracies.mean()))

    def embed(size: int) -> Cost:
        episodes = 1 if size == 1 else 4 * size  # Enough to meet nearly every image.
        cold, warm = run(size, episodes), run(size, episodes)
        return Cost(max(cold.seconds - warm.seconds, 0), cold.compiling)

    embedded, size = grown(embed, 1, math.ceil(len(images) / (protocol.way * each)))
    scored, episodes = grown(lambda episodes: run(1, episodes), 2, protocol.episodes)

    # Only the images that some episode draws are embedded. The bank is taken to cost as much an image.
    draws = protocol.episodes * protocol.way * sum(shot + protocol.queries for shot in protocol.shots)
    wanted = len(images) * -math.expm1(-draws / len(images)) * protocol.repeats
    wanted += sum(len(other.labels) for other in (target.base, target.validation) if other)
    share = wanted / sum(len(each.labels) for each in sample(size) if each)
    cost = embedded * share + Cost(scored.seconds * protocol.episodes * protocol.repeats / episodes)
    return cost, size_on_disk(cache / str(size)) * share, float(accuracies[-1])


def size_on_disk(folder: epath.Path) -> int:
    folders, files = storage.entries(folder)
    with storage.translated("measure", folder):
        own = sum((folder / name).stat().length for name in files)
    return own + sum(size_on_disk(folder / name) for name in folders)
