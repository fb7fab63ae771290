"""What the loop asks of an objective."""

import dataclasses

import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from fsljax.config import AugmentConfig
from fsljax.data.augment import augment
from fsljax.data.batches import Batch
from fsljax.models import Backbone
from fsljax.models.layers import Train

Metrics = dict[str, Float[Array, ""]]

# The optimiser leaves alone whatever an objective keeps in an attribute named `frozen`.
TRAINED = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen")))


@dataclasses.dataclass(frozen=True)
class Setup:
    backbone: Backbone  # As the earlier stage left it, if there was one.
    classes: int
    images: int
    augment: AugmentConfig
    rngs: nnx.Rngs
    earlier: "Objective | None" = None


class Objective(nnx.Module):
    """A backbone with the heads and other state that one way of training needs."""

    def __init__(self, setup: Setup):
        self.backbone, self.augmentation = setup.backbone, setup.augment
        self.backbone.trained_size = self.backbone.config.image_size

    def __call__(self, batch: Batch, train: Train) -> Metrics:
        """`loss` and any other figures to log. State other than parameters is updated in place."""
        raise NotImplementedError

    def views(self, batch: Batch, train: Train) -> Float[Array, "batch view size size 3"]:
        return augment(batch.pixels, batch.zoom, train.next_key(), self.augmentation)


def cross_entropy(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def classification(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Metrics:
    return {"loss": cross_entropy(logits, labels), "accuracy": 100 * (logits.argmax(-1) == labels).mean()}
