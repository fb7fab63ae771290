"""Projects the cost of a validation or an evaluation from a sample of its images and episodes."""

import dataclasses
import math

import numpy as np
from etils import epath

from fsljax.config import EvalConfig, Precision
from fsljax.core import storage
from fsljax.data.benchmark import Benchmark
from fsljax.evaluation.compare import Comparison, compare
from fsljax.evaluation.sets import set_of_images
from fsljax.features.source import FeatureSource
from fsljax.models import Backbone
from fsljax.pipeline.rehearsal.measure import Cost, grown, timed


def project_evaluation(
    protocol: EvalConfig, data: Benchmark, backbone: Backbone, cache: epath.Path, precision: Precision
) -> tuple[Cost, float, float]:
    """Returns the projected cost, the projected bytes of features, and the first method's sample accuracy.

    Embedding and scoring are projected separately. To time embedding, the same comparison runs twice. The
    second run finds its features in `cache`, so the difference between the two is the time spent embedding.
    """
    target = set_of_images(
        data, protocol.split, backbone, Comparison.of(protocol).methods, precision=precision
    )
    images = target.source.images
    per_class = max(protocol.shots) + protocol.queries  # The images that an episode takes from a class.
    once = dataclasses.replace(protocol, repeats=1, disjoint=False)
    accuracies: list[float] = []

    def part(whole: FeatureSource | None, classes: int, rows: int, name: str) -> FeatureSource | None:
        """Returns a source of the first `rows` images of each of the first `classes` classes.

        Duplicate images are left out, because they cannot share an episode.
        """
        if whole is None:
            return None
        distinct = np.sort(np.unique(whole.copies, return_index=True)[1])
        labels = whole.labels[distinct]
        position_in_class = np.arange(len(labels)) - labels.searchsorted(labels)
        chosen = distinct[(labels < classes) & (position_in_class < rows)]
        # A class's first images may be too few clips for an episode, so near copies count as distinct.
        return whole.take(chosen, f"a sample of {whole.name}").ignoring_near_copies().cached_in(cache / name)

    def sample(size: int) -> list[FeatureSource | None]:
        """Returns samples of the evaluated, base and validation images, of about `size` episodes each.

        A larger sample takes more classes, and once it has all of them, more images of each.
        """
        classes = min(size * protocol.way, len(images.classes))
        rows = per_class * size * protocol.way // classes
        return [
            part(whole, classes, rows, str(size)) for whole in (target.source, target.base, target.validation)
        ]

    def run(size: int, episodes: int) -> Cost:
        source, base, validation = sample(size)
        assert source
        short = dataclasses.replace(once, episodes=max(episodes, 2))
        return timed(lambda: accuracies.append(compare(source, short, base, validation)[0].accuracies.mean()))

    def embed(size: int) -> Cost:
        episodes = 1 if size == 1 else 4 * size  # These draw nearly every image of the sample.
        cold, warm = run(size, episodes), run(size, episodes)
        return Cost(max(cold.seconds - warm.seconds, 0), cold.compiling)

    embedded, size = grown(embed, least=1, most=math.ceil(len(images) / (protocol.way * per_class)))
    scored, episodes = grown(lambda episodes: run(1, episodes), least=2, most=protocol.episodes)

    # Only the images that some episode draws are embedded. On average, d draws from n images hit
    # n(1 - exp(-d/n)) of them. A base or validation image is assumed to cost as much as an evaluated one.
    draws = protocol.episodes * protocol.way * sum(shot + protocol.queries for shot in protocol.shots)
    wanted = len(images) * -math.expm1(-draws / len(images)) * protocol.repeats
    wanted += sum(len(other.labels) for other in (target.base, target.validation) if other)
    scale = wanted / sum(len(source.labels) for source in sample(size) if source)
    cost = embedded * scale + Cost(scored.seconds * protocol.episodes * protocol.repeats / episodes)
    return cost, size_on_disk(cache / str(size)) * scale, float(accuracies[-1])


def size_on_disk(folder: epath.Path) -> int:
    """Returns the bytes of all files in `folder` and its subfolders."""
    folders, files = storage.entries(folder)
    own = sum(found[1] for name in files if (found := storage.look_up(folder / name)))
    return own + sum(size_on_disk(folder / name) for name in folders)
