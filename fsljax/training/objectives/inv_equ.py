"""Inv-Equ (Rizve et al. 2021): one head tells 16 geometric transforms apart, and another ignores them."""

import dataclasses
import math
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from fsljax.config import AugmentConfig, ObjectiveConfig, TrainConfig
from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive, Share, Weight
from fsljax.data.augment import augment, quarter_turns
from fsljax.data.batches import Batch
from fsljax.methods.sphere import normalize
from fsljax.models import Backbone
from fsljax.models.backbone import Width
from fsljax.models.heads import Mlp
from fsljax.models.layers import Linear, TrainContext, normal
from fsljax.training.objective import Metrics, Objective, Setup, classification, cross_entropy, divergence

TRANSFORMS = 16


@register("inv-equ")
@dataclasses.dataclass
class InvEqu(ObjectiveConfig):
    distil: bool = False  # Trains a fresh student, with the earlier stage's network as its teacher.
    weight: Weight = 1.0  # The weight of the equivariance and invariance losses.
    dim: Width = 64  # The output width of the invariance head.
    negatives: Annotated[int, Between(1, 2**20)] = 6400  # The number drawn from the memory bank at each step.
    temperature: Positive = 1.0
    memory_momentum: Share = 0.99
    distil_temperature: Positive = 4.0
    fresh: bool = True  # Whether the student starts from random weights, or else from its teacher's.

    def check(self, stage: TrainConfig, earlier: ObjectiveConfig) -> None:
        if self.distil and not (isinstance(earlier, InvEqu) and earlier.dim == self.dim):
            raise UserError("objective.distil needs a teacher: pretrain with inv-equ, at the same dim.")

    def build(self, setup: Setup) -> Objective:
        return InvariantEquivariant(setup, self)


class Outputs(NamedTuple):
    """The backbone's features and the outputs of the three heads, for each of an image's 16 transforms."""

    features: Float[Array, "batch 16 dim"]
    classes: Float[Array, "batch 16 classes"]
    transforms: Float[Array, "batch 16 16"]
    invariant: Float[Array, "batch 16 width"]


class Heads(nnx.Module):
    """The heads that predict the class, predict the transform, and embed an image whatever its transform."""

    def __init__(self, dim: int, classes: int, invariant: int, rngs: nnx.Rngs):
        self.classes = Linear(dim, classes, rngs=rngs)
        self.transforms = Mlp(dim, dim, dim, TRANSFORMS, batch_norm=True, rngs=rngs)
        self.invariant = Mlp(dim, dim, dim, invariant, batch_norm=True, rngs=rngs)

    def __call__(
        self, backbone: Backbone, pixels: Float[Array, "batch 16 size size 3"], train: TrainContext | None
    ) -> Outputs:
        x = backbone(pixels.reshape(-1, *pixels.shape[2:]), train)
        outputs = x, self.classes(x), self.transforms(x, train), self.invariant(x, train)
        return Outputs(*(y.reshape(len(pixels), TRANSFORMS, -1) for y in outputs))


class InvariantEquivariant(Objective):
    """Trains on the sum of the classification, equivariance and invariance losses, and any distillation.

    `memory` is a memory bank: a moving average of each training image's invariant embedding.
    """

    def __init__(self, setup: Setup, config: InvEqu):
        super().__init__(setup)
        self.config = config
        self.heads = Heads(self.backbone.dim, setup.classes, config.dim, setup.rngs)
        self.memory = nnx.Variable(normalize(normal(setup.rngs, (setup.images, config.dim))))
        if config.distil:
            assert isinstance(setup.earlier, InvariantEquivariant)
            self.frozen = nnx.Dict(backbone=setup.backbone, heads=setup.earlier.heads)
            self.backbone = setup.student(config.fresh)

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        pixels = sixteen_transforms(batch, train.next_key(), self.augmentation)
        # Drawn with replacement: a shuffle of the whole memory at every step would cost more than the loss.
        negatives = jax.random.randint(train.next_key(), (self.config.negatives,), 0, len(self.memory[...]))
        return self.loss(pixels, batch, self.memory[...][negatives], train)

    def loss(
        self, pixels: Array, batch: Batch, negatives: Float[Array, "n width"], train: TrainContext
    ) -> Metrics:
        config = self.config
        out = self.heads(self.backbone, pixels, train)
        labels, transforms = jnp.broadcast_arrays(batch.labels[:, None], jnp.arange(TRANSFORMS))
        remembered, original = self.memory[...][batch.indices], out.invariant[:, 0]
        metrics = classification(out.classes, labels)
        metrics["equivariance"] = cross_entropy(out.transforms, transforms)
        metrics["invariance"] = invariance_loss(out.invariant, remembered, negatives, config.temperature)
        metrics["loss"] += config.weight * (metrics["equivariance"] + metrics["invariance"])
        if config.distil:
            teacher = self.frozen["heads"](self.frozen["backbone"], pixels, None)
            metrics["distillation"] = distillation_loss(out, teacher, config.distil_temperature)
            metrics["loss"] += metrics["distillation"]
        # An image can come twice in the batch that joins two epochs. Adding keeps that deterministic.
        change = (1 - config.memory_momentum) * (jax.lax.stop_gradient(original) - remembered)
        self.memory[...] = self.memory[...].at[batch.indices].add(change)
        return metrics


def sixteen_transforms(
    batch: Batch, key: PRNGKeyArray, config: AugmentConfig
) -> Float[Array, "batch 16 size size 3"]:
    """Returns 16 versions of each image: four crops, each in four rotations. The index is 4·crop + rotation.

    The first crop is the whole image. The others keep two thirds of its height, of its width, and of both.
    """
    shift_key, offset_key, colour_key = jax.random.split(key, 3)
    shifted = AugmentConfig(config.crop, padding=config.padding, flip=False)
    images = 255 * augment(batch.pixels, batch.zoom, shift_key, shifted)[:, 0]
    size = images.shape[1]
    short = math.ceil(2 * size / 3)

    def views(image: Array, offsets: Array) -> Array:
        shapes = (size, size, 3), (short, size, 3), (size, short, 3), (short, short, 3)
        # A side that is kept whole starts at 0.
        offsets = jnp.where(jnp.array(shapes)[:, :2] < size, offsets, 0)
        cuts = (
            jax.lax.dynamic_slice(image, (*at, 0), shape) for at, shape in zip(offsets, shapes, strict=True)
        )
        return jnp.stack([jax.image.resize(cut, image.shape, "bilinear") for cut in cuts])

    pixels = jax.vmap(views)(images, jax.random.randint(offset_key, (len(images), 4, 2), 0, size - short))
    pixels = augment(
        pixels, jnp.repeat(batch.zoom[:, :1], 4, 1), colour_key, dataclasses.replace(config, crop="none")
    )
    return quarter_turns(pixels).reshape(len(images), TRANSFORMS, size, size, 3)


def invariance_loss(
    z: Float[Array, "batch 16 width"],
    remembered: Float[Array, "batch width"],
    negatives: Float[Array, "n width"],
    temperature: float,
) -> Float[Array, ""]:
    """Returns a contrastive loss that pulls each transform's embedding towards the untransformed image's.

    The untransformed image's embedding is itself pulled towards its entry in the memory bank.
    """
    z = normalize(z)
    anchors = jnp.broadcast_to(z[:, :1], z.shape).at[:, 0].set(normalize(remembered))
    positive = jnp.sum(anchors * z, -1) / temperature
    negative = jax.nn.logsumexp(z @ normalize(negatives).T / temperature, -1)
    return jax.nn.softplus(negative - positive).mean()


def distillation_loss(student: Outputs, teacher: Outputs, temperature: float) -> Float[Array, ""]:
    return (
        divergence(student.classes, teacher.classes, temperature)
        + divergence(student.transforms, teacher.transforms, temperature)
        + jnp.square(student.invariant - teacher.invariant).mean()
        + jnp.square(student.features - teacher.features).mean()
    )
