"""Every program that a run compiles, described by its shapes alone, at the sizes of miniImageNet.

Each function yields names, and with each a function that compiles for whatever `sharding.devices()` gives.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx

from fsljax.config import Config
from fsljax.config_files import load_config, shipped
from fsljax.core import sharding
from fsljax.data import crops
from fsljax.data.batches import Fusion
from fsljax.data.canvases import shape_for_crops
from fsljax.data.dataset import ImageSet
from fsljax.data.episodes import sample_episodes
from fsljax.evaluation import parse_method, runner
from fsljax.features import embed
from fsljax.features.cutters import DeviceCutter, Job, compiled_cut
from fsljax.features.readouts import ReadoutSpec
from fsljax.foreground import seek
from fsljax.learners import Learner, Resources, Rows, Transform
from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.models.precision import computing_in, extraction_dtype
from fsljax.training.loop import Stage, compile_stage
from fsljax.training.objective import Setup
from fsljax.training.step import first_state

Compiled = tuple[list[jax.stages.Compiled], str]  # Programs that run one after another, and a note.
Programs = Iterator[tuple[str, Callable[[], Compiled]]]

_DINOV2 = BackboneConfig("dinov2", (384,) * 12, "token", image_size=224, interpolation="bicubic")
_BASE_CLASSES, _TEST_CLASSES, _EACH = 64, 20, 600


def recipes(preset: str) -> Programs:
    """Yields the training stages of the shipped configs. A stage that two of them share comes once."""
    seen = []
    for recipe in shipped():
        config = load_config(f"{recipe}:{preset}")
        for name, stage in config.stages().items():
            if (work := (config.backbone, stage.objective, stage.batch_size, stage.augment)) not in seen:
                seen.append(work)
                title = f"`{recipe}:{preset}`, {name} ({stage.objective.name}, batch {stage.batch_size})"
                yield title, functools.partial(_training_step, config, name)


def extraction(preset: str) -> Programs:
    """Yields COS, and the embedding of crops with each of the shipped configs' backbones and with DINOv2."""
    yield f"COS of `cosoc:{preset}`", functools.partial(_cos, load_config(f"cosoc:{preset}"))
    backbones = {}
    for recipe in shipped():
        config = load_config(f"{recipe}:{preset}").backbone
        backbones.setdefault(config.name, config)
    for name, config in backbones.items():
        yield f"Extraction, {name} at {config.image_size} px", functools.partial(_embedding, config, 7)
    yield "Extraction, DINOv2-small's readouts", functools.partial(_embedding, _DINOV2, 7, readouts=True)


def learners(preset: str) -> Programs:
    """Yields every learner and every transform, on 2,000 five-way 5-shot episodes."""
    backbone = load_config(f"cosoc:{preset}").backbone
    # A part that needs validation only stands for the others, among which it chooses.
    names = [name for kinds in (Learner.kinds, Transform.kinds) for name in kinds]
    for name in names:
        if not parse_method(name).needs.validation:
            yield f"Episodes of `{name}`", functools.partial(_episodes, name, backbone)


def _images(classes: int) -> ImageSet:
    """Describes photos that do not exist: 500 × 375, some of them upright, and a few far larger."""
    labels = np.arange(classes, dtype=np.int32).repeat(_EACH)
    names, sizes = list(map(str, range(len(labels)))), np.tile(np.int32([500, 375]), (len(labels), 1))
    sizes[::4], sizes[::100] = (375, 500), (2000, 1500)
    records = [np.zeros((375, 500, 3), np.uint8)] * len(labels)
    return ImageSet(names, labels, list(map(str, range(classes))), records, sizes=sizes)


def _shapes(tree: Any, where: jax.sharding.Sharding | None = None) -> Any:
    def shape(x: Any) -> jax.ShapeDtypeStruct:
        x = x if hasattr(x, "shape") else jnp.asarray(x)  # Some of a learner's settings are traced.
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where or sharding.replicated())

    return jax.tree.map(shape, tree)


def _array(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Returns an array that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _training_step(config: Config, name: str) -> Compiled:
    images, backbone, objective = _images(_BASE_CLASSES), build_backbone(config.backbone), None
    for each, stage in config.stages().items():
        setup = Setup(backbone, _BASE_CLASSES, len(images), stage.augment, nnx.Rngs(0), earlier=objective)
        objective = stage.objective.build(setup)
        backbone = objective.backbone
        if each == name:
            break
    fusion = None
    if stage.foreground != "none":
        boxes = np.tile(crops.spread_boxes(config.cos.top_k), (len(images), 1, 1))
        fusion = Fusion(boxes, np.full(boxes.shape[:2], 0.1))
    inputs = Stage(name, epath.Path(), stage, images, seed=0, made_from={}, fusion=fusion)
    step = compile_stage(
        objective, inputs, first_state(objective, stage.optimizer), stage.length(len(images))
    )
    return [step.run], f"{step.feed.placement} images" + (", rematerialised" if step.rematerialized else "")


def _embedding(config: BackboneConfig, views: int, readouts: bool = False) -> Compiled:
    backbone = computing_in(extraction_dtype("auto"), build_backbone(config, abstract=True))
    size, images = config.image_size, _images(1)
    batch = embed.batch_size(size, len(images) * views)
    canvas = shape_for_crops(images.sizes, size, crops.MIN_AREA)
    job = Job(images, _array(len(images), views, 4), size, config.interpolation, batch)
    loaded = _shapes(DeviceCutter(job, canvas).load(np.arange(batch)), sharding.by_rows())
    cut = compiled_cut(canvas, size, config.interpolation, sharding.by_rows()).lower(loaded)

    graph, state = nnx.split(backbone)
    weights, structure = jax.tree.flatten(_shapes(state))
    pixels = _shapes(_array(batch, size, size, 3, dtype=np.uint8), sharding.by_rows())
    forward = embed.compiled_forward(graph, structure, sharding.replicated())
    embedded = forward.lower(weights, pixels, ReadoutSpec(readouts, zoomed=False))
    return [cut.compile(), embedded.compile()], f"{batch:,} crops a batch"


def _cos(config: Config) -> Compiled:
    """Its embedding is that of extraction. The rest is storing the features, and clustering them."""
    cos, classes, longest = config.cos, len(sharding.devices()), seek.padded_class_size(_EACH)
    dim = build_backbone(config.backbone, abstract=True).dim
    features, keys, mask = _shapes(
        (
            _array(classes, longest, cos.crops, dim),
            _array(classes, 2, dtype=np.uint32),
            _array(classes, longest, dtype=bool),
        ),
        sharding.by_rows(),
    )
    batch = embed.batch_size(config.backbone.image_size, _EACH * cos.crops)
    store = seek.compiled_store(sharding.by_rows())
    stored = store.lower(features, *_shapes((_array(batch, 3, dtype=np.int32), _array(batch, dim))))
    cluster = seek.compiled_clustering(cos.clusters, cos.gamma, cos.reference, sharding.replicated())
    return [stored.compile(), cluster.lower(features, keys, mask).compile()], "a class on each device"


def _episodes(name: str, config: BackboneConfig) -> Compiled:
    method, images = parse_method(name), _images(_TEST_CLASSES)
    needs, count = method.needs, len(images)
    backbone = build_backbone(_DINOV2 if needs.readouts else config, abstract=True)
    dim, size, views = backbone.dim, backbone.config.image_size, method.views.count
    rows = Rows(
        views=_array(count, views, dim),
        features=_array(count, dim),
        boxes=_array(count, views, 4),
        real=_array(count, dtype=bool),
        readouts=_readouts(backbone, count, method.views.zoomed) if needs.readouts else (),
        pixels=_array(count, size, size, 3, dtype=np.uint8) if needs.pixels else None,
    )
    given = Resources(backbone=backbone if needs.pixels else None)
    if needs.bank:
        base = _images(_BASE_CLASSES).labels
        given = dataclasses.replace(
            given, bank=_array(len(base), dim), bank_labels=base, bank_way=_BASE_CLASSES
        )
    if needs.trained:
        weights = method.classifier.first_weights(dim, np.random.default_rng(0))
        given = dataclasses.replace(given, trained=jax.tree.map(np.float32, weights))
    episodes = sample_episodes(images.labels, images.classes, way=5, shot=5, queries=15, count=2000)
    predict, chunk = runner.program(needs, episodes, rows, given)
    table = _shapes(runner.episode_table(episodes, np.arange(chunk) % len(episodes)), sharding.by_rows())
    lowered = predict.lower(*_shapes((method.bind(given).learner, np.uint32(0), rows)), table)
    return [lowered.compile()], f"{chunk:,} episodes a call"


def _readouts(backbone: Backbone, count: int, zoomed: bool) -> tuple[np.ndarray, ...]:
    size = backbone.config.image_size
    pixels = jax.ShapeDtypeStruct((1, size, size, 3), np.float32)
    return tuple(
        _array(count, x.shape[1]) for x in nnx.eval_shape(ReadoutSpec(True, zoomed), backbone, pixels)
    )
