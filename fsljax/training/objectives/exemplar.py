"""Exemplar (Zhao et al. 2021): MoCo, with the query's own class left out of the negatives."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fsljax.config import ObjectiveConfig, TrainConfig
from fsljax.core.errors import UserError
from fsljax.core.registry import register
from fsljax.core.settings import Between, Count, Positive, Share
from fsljax.data.batches import Batch
from fsljax.methods.sphere import normalize
from fsljax.models.backbone import Width
from fsljax.models.heads import Mlp
from fsljax.models.layers import TrainContext, normal
from fsljax.training.objective import Metrics, Objective, Setup, classification


@register("exemplar")
@dataclasses.dataclass
class Exemplar(ObjectiveConfig):
    mask_same_class: bool = True  # Without it, this is plain MoCo.
    queue: Annotated[int, Between(1, 2**22)] = 65_536  # The number of past keys that are kept as negatives.
    dim: Width = 128  # The output width of the projection head.
    temperature: Positive = 0.07
    momentum: Share = 0.999  # The decay of the key encoder's moving average.
    groups: Count = 2  # The number of groups in shuffled BatchNorm. The authors had one on each of two GPUs.

    def views(self) -> int:
        return 2

    def check(self, stage: TrainConfig, earlier: ObjectiveConfig) -> None:
        if self.queue < stage.batch_size:
            raise UserError(f"objective.queue ({self.queue}) must hold a batch ({stage.batch_size}).")
        if self.queue * self.dim > 2**30:
            raise UserError(f"objective.queue times dim ({self.queue * self.dim:,}) must be at most 2^30.")
        if stage.batch_size % self.groups:
            raise UserError(f"objective.groups ({self.groups}) must divide batch_size ({stage.batch_size}).")

    def build(self, setup: Setup) -> Objective:
        return Contrast(setup, self)


class Contrast(Objective):
    """Trains one crop of an image (the query) to pick another crop of it (the key) from a queue of negatives.

    The keys come from a moving average of the backbone and its head, which is kept in `frozen`.
    """

    def __init__(self, setup: Setup, config: Exemplar):
        super().__init__(setup)
        self.config = config
        self.head = Mlp(self.backbone.dim, self.backbone.dim, config.dim, rngs=setup.rngs)
        self.frozen = nnx.Dict(backbone=nnx.clone(self.backbone), head=nnx.clone(self.head))
        self.queue = nnx.Variable(normalize(normal(setup.rngs, (config.queue, config.dim))))
        self.queue_labels = nnx.Variable(jnp.full(config.queue, -1, jnp.int32))
        self.queue_start = nnx.Variable(jnp.int32(0))

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        views = self.views(batch, train)
        keys = jax.lax.stop_gradient(self._keys(views[:, 1], train))
        train = dataclasses.replace(train, groups=self.config.groups)
        queries = normalize(self.head(self.backbone(views[:, 0], train), train))

        negatives = queries @ self.queue[...].T
        if self.config.mask_same_class:
            negatives = jnp.where(batch.labels[:, None] == self.queue_labels[...], -jnp.inf, negatives)
        logits = jnp.concatenate([jnp.sum(queries * keys, 1, keepdims=True), negatives], 1)
        self._enqueue(keys, batch.labels)
        return classification(logits / self.config.temperature, jnp.zeros(len(keys), int))

    def _keys(
        self, pixels: Float[Array, "batch size size 3"], train: TrainContext
    ) -> Float[Array, "batch dim"]:
        """Moves the key encoder towards the trained one, and returns its unit features for `pixels`."""
        momentum = self.config.momentum
        for name, encoder in self.frozen.items():
            old, new = nnx.state(encoder, nnx.Param), nnx.state(getattr(self, name), nnx.Param)
            moved = jax.tree.map(lambda a, b: momentum * a + (1 - momentum) * b, old, new)
            nnx.update(encoder, jax.lax.stop_gradient(moved))
        # A key that shared BatchNorm statistics with its query could be recognised by them alone.
        places = jax.random.permutation(train.next_key(), len(pixels))
        shuffled = TrainContext(train.next_key(), train.step, groups=self.config.groups, places=places)
        return normalize(self.frozen["head"](self.frozen["backbone"](pixels, shuffled), shuffled))

    def _enqueue(self, keys: Float[Array, "batch dim"], labels: Int[Array, " batch"]) -> None:
        slots = (self.queue_start[...] + jnp.arange(len(keys))) % self.config.queue
        self.queue[...] = self.queue[...].at[slots].set(keys, unique_indices=True)
        self.queue_labels[...] = self.queue_labels[...].at[slots].set(labels, unique_indices=True)
        self.queue_start[...] = (slots[-1] + 1) % self.config.queue
