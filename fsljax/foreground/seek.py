"""COS over a whole set. Memory holds the features of one class for each device."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Array, Int

from fsljax import weights
from fsljax.config import CosConfig
from fsljax.core import preemption, settings, sharding, storage
from fsljax.core.progress import progress
from fsljax.data import crops, survey
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.views import random_boxes
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.methods.cos import foreground_distances
from fsljax.models import Backbone

Found = dict[str, np.ndarray]  # For one class: its best `boxes`, their `distances`, and `eta`.


def cos_inputs(backbone: Backbone, images: ImageSet, config: CosConfig, seed: int) -> dict[str, Any]:
    made_from = {"weights": weights.fingerprint(backbone), "data": survey.fingerprint(images)}
    own = settings.to_dict(config) | {"seed": seed, "size": backbone.config.image_size}
    del own["backbone"]  # The weights tell which it was, wherever they lie now.
    return made_from | {"settings": own}


def seek_foreground(
    backbone: Backbone, images: ImageSet, config: CosConfig, seed: int = 0, cache: epath.Path | None = None
) -> ForegroundBoxes:
    """Finished classes wait in `cache`, so that an interrupted search resumes."""
    images = survey.survey(images)
    made_from = cos_inputs(backbone, images, config, seed)
    members = np.split(np.arange(len(images)), np.bincount(images.labels).cumsum()[:-1])
    tag = hashlib.sha256(json.dumps(made_from).encode()).hexdigest()[:16]
    files = [cache / f"{tag}-{label}.npz" for label in range(len(members))] if cache else []
    done = [label for label, file in enumerate(files) if sharding.agree(storage.exists(file))]
    found = {label: storage.read_arrays(files[label], "COS class")[1] for label in done}
    # Classes of like size go together, since those that are clustered at once are padded alike.
    waiting = sorted(set(range(len(members))) - set(done), key=lambda label: (len(members[label]), label))
    with progress("cos", len(images), "images", sum(len(members[label]) for label in done)) as advance:
        embed, width = Embedder(backbone, advance), len(sharding.devices())
        for group in (waiting[start : start + width] for start in range(0, len(waiting), width)):
            preemption.stop_if_requested()
            results = _seek(embed, images, group, [members[label] for label in group], config, seed)
            for label, result in zip(group, results, strict=True):
                found[label] = result
                if cache and sharding.is_leader():
                    storage.write_arrays(files[label], "COS class", {}, **result)

    classes = [found[label] for label in range(len(members))]
    boxes, distances = (np.concatenate([each[name] for each in classes]) for name in ("boxes", "distances"))
    eta = np.array([each["eta"] for each in classes])
    # The authors' code has one η for the whole set, taken over all centroids. Scores can then be negative.
    scores = 1 - distances / np.maximum(eta.max() if config.reference else eta[images.labels, None], 1e-6)
    return ForegroundBoxes(images.names, boxes, scores, made_from)


def _seek(
    embed: Embedder,
    images: ImageSet,
    labels: Sequence[int],
    members: Sequence[Int[np.ndarray, " image"]],
    config: CosConfig,
    seed: int,
) -> list[Found]:
    width, longest = len(sharding.devices()), _padded(max(map(len, members)))
    features = np.zeros((width, longest, config.crops + config.reference, embed.backbone.dim), np.float32)
    mask, keys = np.zeros((width, longest), bool), np.zeros((width, 2), np.uint32)
    candidates = []
    for slot, (label, rows) in enumerate(zip(labels, members, strict=True)):
        own = images.take(rows)
        boxes = random_boxes(own, np.column_stack([np.full(len(rows), seed), rows]), config.crops)
        if config.reference:
            boxes = np.concatenate([np.broadcast_to(crops.WHOLE_IMAGE, (len(rows), 1, 4)), boxes], 1)
        candidates.append(boxes)
        features[slot, : len(rows)], mask[slot, : len(rows)] = embed(own, boxes), True
        keys[slot] = seed, label

    cluster = _compiled(config.clusters, config.gamma, config.reference, sharding.replicated())
    inputs = sharding.shard(tuple(x[sharding.host_rows(width)] for x in (features, keys, mask)))
    results = []
    for boxes, to_kept, to_any in zip(candidates, *jax.device_get(cluster(*inputs)), strict=False):
        best = np.argsort(to_kept[: len(boxes)], axis=1, kind="stable")[:, : config.top_k]
        rows = np.arange(len(boxes))[:, None]
        eta = (to_any if config.reference else to_kept).max()
        results.append({"boxes": boxes[rows, best], "distances": to_kept[rows, best], "eta": eta})
    return results


def _padded(images: int) -> int:
    """At most an eighth more, so that uneven classes share a few compilations."""
    return images + -images % 2 ** max(images.bit_length() - 4, 3)


@functools.cache
def _compiled(
    clusters: int, gamma: float, strict: bool, replicated: Any
) -> Callable[..., tuple[Array, Array]]:
    def cluster(features: Array, seeds: Array, mask: Array) -> tuple[Array, Array]:
        key = jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])
        return foreground_distances(features, key, clusters=clusters, gamma=gamma, mask=mask, strict=strict)

    return jax.jit(sharding.on_each_device(jax.vmap(cluster), shared=0, split=3), out_shardings=replicated)
