"""COS over a whole set. Each device keeps the features of one class, and then clusters them."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Float, Int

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
    recorded = made_from | {"precision": backbone.dtype}  # Finished boxes stay valid at any precision.
    tag = hashlib.sha256(
        json.dumps(made_from if backbone.dtype == "float32" else recorded).encode()
    ).hexdigest()[:16]
    files = [cache / f"{tag}-{label}.npz" for label in range(len(members))] if cache else []
    done = [label for label, file in enumerate(files) if sharding.agree(storage.exists(file))]
    found = {label: storage.read_arrays(files[label], "COS class")[1] for label in done}
    # Classes of like size go together, since those that are clustered at once are padded alike.
    waiting = sorted(set(range(len(members))) - set(done), key=lambda label: (len(members[label]), label))
    with progress("cos", len(images), "images", sum(len(members[label]) for label in done)) as advance:
        embed, width = Embedder(backbone, advance).for_crops(images, crops.MIN_AREA), len(sharding.devices())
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
    return ForegroundBoxes(images.names, boxes, scores, recorded)


def _seek(
    embed: Embedder,
    images: ImageSet,
    labels: Sequence[int],
    members: Sequence[Int[np.ndarray, " image"]],
    config: CosConfig,
    seed: int,
) -> list[Found]:
    width, longest = len(sharding.devices()), padded_class_size(max(map(len, members)))
    rows = np.concatenate(members)
    own = images.take(rows)
    boxes = random_boxes(own, np.column_stack([np.full(len(rows), seed), rows]), config.crops)
    if config.reference:
        boxes = np.concatenate([np.broadcast_to(crops.WHOLE_IMAGE, (len(rows), 1, 4)), boxes], 1)
    mask, keys = np.zeros((width, longest), bool), np.zeros((width, 2), np.uint32)
    for device, (label, class_rows) in enumerate(zip(labels, members, strict=True)):
        mask[device, : len(class_rows)], keys[device] = True, (seed, label)

    features = _embed_by_class(embed, own, boxes, mask)
    cluster = compiled_clustering(config.clusters, config.gamma, config.reference, sharding.replicated())
    local = sharding.host_rows(width)
    found = cluster(features, *sharding.shard((keys[local], mask[local])))
    candidates = np.split(boxes, mask.sum(1).cumsum()[: len(members) - 1])
    results = []
    for boxes, to_kept, to_any in zip(candidates, *jax.device_get(found), strict=False):
        best = np.argsort(to_kept[: len(boxes)], axis=1, kind="stable")[:, : config.top_k]
        rows = np.arange(len(boxes))[:, None]
        eta = (to_any if config.reference else to_kept).max()
        results.append({"boxes": boxes[rows, best], "distances": to_kept[rows, best], "eta": eta})
    return results


def _embed_by_class(
    embed: Embedder, images: ImageSet, boxes: Float[np.ndarray, "image crop 4"], mask: np.ndarray
) -> Float[Array, "device image crop dim"]:
    """Gathers the features on the devices, with the images in the places that `mask` marks."""
    features = jnp.zeros((*mask.shape, boxes.shape[1], embed.backbone.dim), device=sharding.by_rows())
    places = np.argwhere(np.broadcast_to(mask[..., None], features.shape[:3])).astype(np.int32)
    for slots, batch in embed.batches(images, boxes):
        # The rows of padding are sent out of bounds, where they are dropped.
        where = np.pad(places[slots], ((0, len(batch) - len(slots)), (0, 0)), constant_values=len(mask))
        features = compiled_store(sharding.by_rows())(features, sharding.replicate(where), batch)
    return features


@functools.cache
def compiled_store(by_rows: Any) -> Callable[..., Array]:
    def store(features: Array, places: Int[Array, "batch 3"], batch: Float[Array, "batch dim"]) -> Array:
        return features.at[tuple(places.T)].set(batch, mode="drop")

    return jax.jit(store, donate_argnums=0, out_shardings=by_rows)


def padded_class_size(images: int) -> int:
    """At most an eighth more, so that uneven classes share a few compilations."""
    return images + -images % 2 ** max(images.bit_length() - 4, 3)


@functools.cache
def compiled_clustering(
    clusters: int, gamma: float, strict: bool, replicated: Any
) -> Callable[..., tuple[Array, Array]]:
    def cluster(features: Array, seeds: Array, mask: Array) -> tuple[Array, Array]:
        key = jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])
        return foreground_distances(features, key, clusters=clusters, gamma=gamma, mask=mask, strict=strict)

    return jax.jit(sharding.on_each_device(jax.vmap(cluster), shared=0, split=3), out_shardings=replicated)
