"""S2M2 (Mangla et al. 2020): predicts each image's rotation and class, and then adds manifold mixup."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.data.augment import quarter_turns
from fsljax.data.batches import Batch
from fsljax.models.heads import CosineHead
from fsljax.models.layers import Linear, Map, TrainContext
from fsljax.training.objective import Metrics, Objective, Setup, classification, cross_entropy
from fsljax.training.objectives.baseline_pp import BaselinePlusPlus


@register("s2m2")
@dataclasses.dataclass
class S2M2(BaselinePlusPlus):
    mixup: bool = True  # Off in the first phase. The second phase keeps the first phase's class head.
    alpha: Positive = 2.0  # λ is drawn from Beta(α, α).

    def build(self, setup: Setup) -> Objective:
        return RotationMixup(setup, self)


class RotationMixup(Objective):
    def __init__(self, setup: Setup, config: S2M2):
        super().__init__(setup)
        self.config = config
        earlier = setup.earlier
        self.head: CosineHead = earlier.head if isinstance(earlier, RotationMixup) else config.head(setup)
        self.turn_head = Linear(self.backbone.dim, 4, rngs=setup.rngs)

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        pixels, labels = self.views(batch, train)[:, 0], batch.labels
        if not self.config.mixup:
            return self.rotation(pixels, labels, train)
        share = jax.random.beta(train.next_key(), self.config.alpha, self.config.alpha)
        site = jax.random.randint(train.next_key(), (), 0, len(self.backbone.stages()) + 1)
        mixup_loss = self.mixup(pixels, labels, share, site, train)
        # A batch comes in random order, so every fourth row is a random quarter of it.
        metrics = self.rotation(pixels[::4], labels[::4], train)
        return metrics | {"loss": metrics["loss"] + mixup_loss, "mixup_loss": mixup_loss}

    def rotation(self, pixels: Map, labels: Int[Array, " batch"], train: TrainContext) -> Metrics:
        """Returns the metrics on four rotations of each image. The class and rotation losses weigh alike."""
        features = self.backbone(quarter_turns(pixels).reshape(-1, *pixels.shape[1:]), train)
        metrics = classification(self.head(features), jnp.repeat(labels, 4))
        turn_loss = cross_entropy(self.turn_head(features), jnp.tile(jnp.arange(4), len(labels)))
        return metrics | {"loss": (metrics["loss"] + turn_loss) / 2, "turn_loss": turn_loss}

    def mixup(
        self,
        pixels: Map,
        labels: Int[Array, " batch"],
        share: Float[Array, ""],
        site: Int[Array, ""],
        train: TrainContext,
    ) -> Float[Array, ""]:
        """Returns the manifold mixup loss, with the maps mixed after `site` stages. `share` is λ."""

        # A batch comes in random order, so the row before is a random partner. With that choice, only one
        # row crosses between neighbouring devices.
        def mix(x: Map, here: int) -> Map:
            weight = jnp.where(here == site, share, 1).astype(x.dtype)
            return weight * x + (1 - weight) * jnp.roll(x, 1, 0)

        logits = self.head(self.backbone(pixels, TrainContext(train.next_key(), train.step, mix=mix)))
        own_loss = share * cross_entropy(logits, labels)
        partner_loss = (1 - share) * cross_entropy(logits, jnp.roll(labels, 1))
        return own_loss + partner_loss
