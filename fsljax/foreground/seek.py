"""Runs COS, the Clustering-based Object Seeker, on every class of a training set.

`methods/cos.py` explains the method and holds its mathematics. This module supplies the features and collects
the results. For each class, it:

1. draws `config.crops` random boxes in each image, and embeds them with the backbone;
2. calls `foreground_distances`, which clusters the class's crops, keeps the clusters that enough images
   share, and gives each crop's distance d to the nearest kept centroid;
3. keeps the `config.top_k` crops of each image with the smallest d, and records η, the class's largest d.

A kept crop's foreground score is 1 - d / η. `fusion.py` turns the boxes and scores into the probabilities
with which training samples them.

Classes are independent of each other, so they are taken in groups of one class for each device. A device
holds the features of its class and clusters them, and only the distances return to the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import Array, Float, Int

from fsljax import weights
from fsljax.config import CosConfig
from fsljax.core import preemption, settings, sharding
from fsljax.core.progress import progress
from fsljax.data import crops, survey
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.shards import ShardCache, hash_of
from fsljax.features.views import random_boxes
from fsljax.foreground.boxes import ForegroundBoxes
from fsljax.methods.cos import foreground_distances
from fsljax.models import Backbone

# The result for one class: the best "boxes" of each image [image, top_k, 4], their "distances" to the nearest
# kept centroid [image, top_k], and the class's "eta".
Found = dict[str, np.ndarray]


def cos_inputs(backbone: Backbone, images: ImageSet, config: CosConfig, seed: int) -> dict[str, Any]:
    """Returns the settings and fingerprints that COS's boxes depend on, by which stale boxes are detected.

    The precision is left out, so that finished boxes stay valid at any precision.
    """
    made_from = {"weights": weights.fingerprint(backbone), "data": survey.fingerprint(images)}
    cos_settings = settings.to_dict(config) | {"seed": seed, "size": backbone.config.image_size}
    del cos_settings["backbone"]  # The fingerprint identifies the weights, even if their file has moved.
    return made_from | {"settings": cos_settings}


def seek_foreground(
    backbone: Backbone, images: ImageSet, config: CosConfig, seed: int = 0, cache: epath.Path | None = None
) -> ForegroundBoxes:
    """Returns the `config.top_k` crops of each image that most likely show its object, with their scores.

    Each finished class is stored in the folder `cache`, if one is given, so that an interrupted search can
    resume.
    """
    images = survey.survey(images)
    made_from = cos_inputs(backbone, images, config, seed)
    # The images are sorted by class, so `members[label]` is a run of consecutive indices.
    members = np.split(np.arange(len(images)), np.bincount(images.labels).cumsum()[:-1])
    recorded = made_from | {"precision": backbone.dtype}

    # Classes of two precisions must not be mixed. Float32 is left unnamed, as in the caches of stored runs.
    tag = hash_of(made_from if backbone.dtype == "float32" else recorded)[:16]
    shards = ShardCache(cache, "COS class")
    found = {label: arrays for label in range(len(members)) if (arrays := shards.read(f"{tag}-{label}"))}

    # The classes of a group are padded to the largest of them, so classes of similar size go together.
    waiting = sorted(set(range(len(members))) - set(found), key=lambda label: (len(members[label]), label))
    with progress("cos", len(images), "images", sum(len(members[label]) for label in found)) as advance:
        # The crops are cut on the device, from images that are decoded large enough for the smallest crop.
        embed = Embedder(backbone, advance).for_crops(images, crops.MIN_AREA)
        devices = len(sharding.devices())
        for start in range(0, len(waiting), devices):
            group = waiting[start : start + devices]
            preemption.stop_if_requested()
            results = _seek(embed, images, group, [members[label] for label in group], config, seed)
            for label, result in zip(group, results, strict=True):
                found[label] = result
                shards.write(f"{tag}-{label}", result)

    classes = [found[label] for label in range(len(members))]
    boxes = np.concatenate([each["boxes"] for each in classes])
    distances = np.concatenate([each["distances"] for each in classes])
    class_eta = np.array([each["eta"] for each in classes])
    # The paper has one η for each class. The authors' code, which `config.reference` follows, has one for the
    # whole set, and measures it to the nearest of all centroids, kept or not. A distance can then exceed η,
    # which gives a negative score.
    eta = class_eta.max() if config.reference else class_eta[images.labels, None]
    scores = 1 - distances / np.maximum(eta, 1e-6)
    return ForegroundBoxes(names=images.names, boxes=boxes, scores=scores, made_from=recorded)


def _seek(
    embed: Embedder,
    images: ImageSet,
    labels: Sequence[int],
    members: Sequence[Int[np.ndarray, " image"]],
    config: CosConfig,
    seed: int,
) -> list[Found]:
    """Runs COS on a group of classes, at most one for each device, and returns the result of each.

    `members[i]` holds the indices in `images` of the class `labels[i]`.
    """
    devices = len(sharding.devices())
    padded_size = padded_class_size(max(map(len, members)))
    rows = np.concatenate(members)
    group_images = images.take(rows)
    # An image's boxes depend only on the seed and its index in the whole set, and so not on the grouping.
    image_seeds = np.column_stack([np.full(len(rows), seed), rows])
    boxes = random_boxes(group_images, image_seeds, config.crops)
    if config.reference:  # The authors' code makes the whole image a candidate too.
        boxes = np.concatenate([np.broadcast_to(crops.WHOLE_IMAGE, (len(rows), 1, 4)), boxes], 1)

    mask = np.zeros((devices, padded_size), bool)  # True for an image, and False for padding.
    kmeans_seeds = np.zeros((devices, 2), np.uint32)
    for device, (label, class_rows) in enumerate(zip(labels, members, strict=True)):
        mask[device, : len(class_rows)] = True
        kmeans_seeds[device] = seed, label

    features = _embed_by_class(embed, group_images, boxes, mask)
    cluster = compiled_clustering(config.clusters, config.gamma, config.reference, sharding.replicated())
    local = sharding.host_rows(devices)
    distances = cluster(features, *sharding.shard((kmeans_seeds[local], mask[local])))
    # Each crop's distance to the nearest kept centroid, and to the nearest of all, as [device, image, crop].
    all_to_kept, all_to_any = jax.device_get(distances)

    boxes_by_class = np.split(boxes, mask.sum(1).cumsum()[: len(members) - 1])
    results = []
    # The last group may have fewer classes than there are devices.
    for class_boxes, to_kept, to_any in zip(boxes_by_class, all_to_kept, all_to_any, strict=False):
        best = np.argsort(to_kept[: len(class_boxes)], axis=1, kind="stable")[:, : config.top_k]
        image = np.arange(len(class_boxes))[:, None]
        eta = (to_any if config.reference else to_kept).max()  # The padding has distances of 0.
        results.append({"boxes": class_boxes[image, best], "distances": to_kept[image, best], "eta": eta})
    return results


def _embed_by_class(
    embed: Embedder, images: ImageSet, boxes: Float[np.ndarray, "image crop 4"], mask: np.ndarray
) -> Float[Array, "device image crop dim"]:
    """Embeds every box, and returns the features with each class on its own device.

    `mask[device, position]` is True at the positions that the images fill, in order. The others stay zero.
    """
    features = jnp.zeros((*mask.shape, boxes.shape[1], embed.backbone.dim), device=sharding.by_rows())
    # `places[slot]` is the (device, image, crop) of the box that the embedder numbers `slot`.
    places = np.argwhere(np.broadcast_to(mask[..., None], features.shape[:3])).astype(np.int32)
    for slots, batch in embed.batches(images, boxes):
        # A batch may end with rows of padding. Their device index is out of bounds, so they are dropped.
        where = np.pad(places[slots], ((0, len(batch) - len(slots)), (0, 0)), constant_values=len(mask))
        features = compiled_store(sharding.by_rows())(features, sharding.replicate(where), batch)
    return features


@functools.cache
def compiled_store(by_rows: Any) -> Callable[..., Array]:
    """Returns a jitted function that writes a batch of features into the array of all features, in place.

    Each row of its `places` is the (device, image, crop) of one feature. `by_rows` is the result's sharding.
    """

    def store(features: Array, places: Int[Array, "batch 3"], batch: Float[Array, "batch dim"]) -> Array:
        return features.at[tuple(places.T)].set(batch, mode="drop")

    return jax.jit(store, donate_argnums=0, out_shardings=by_rows)


def padded_class_size(images: int) -> int:
    """Rounds a class's size up, so that classes of uneven sizes share a few compiled programs.

    The result is a multiple of 8. A class of 64 images or more grows by at most an eighth.
    """
    return images + -images % 2 ** max(images.bit_length() - 4, 3)


@functools.cache
def compiled_clustering(
    clusters: int, gamma: float, strict: bool, replicated: Any
) -> Callable[..., tuple[Array, Array]]:
    """Returns a jitted function that runs `foreground_distances` on each device, for that device's class.

    The function takes the features, the pair (seed, label) that seeds k-means, and the mask of real images,
    each with a first axis over the devices. `replicated` is the sharding of its results, which every host
    reads.
    """

    def cluster(features: Array, seeds: Array, mask: Array) -> tuple[Array, Array]:
        key = jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])
        return foreground_distances(features, key, clusters=clusters, gamma=gamma, mask=mask, strict=strict)

    # All three arguments are split among the devices, and none is shared by them.
    return jax.jit(sharding.on_each_device(jax.vmap(cluster), shared=0, split=3), out_shardings=replicated)
