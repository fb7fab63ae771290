"""What the loop asks of an objective."""

import dataclasses

import jax
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from fsljax.config import AugmentConfig
from fsljax.data.augment import augment
from fsljax.data.batches import Batch
from fsljax.models import Backbone, build_backbone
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

    def student(self, fresh: bool) -> Backbone:
        """A second backbone, for the first to teach."""
        if not fresh:
            return nnx.clone(self.backbone)
        return build_backbone(self.backbone.config, int(jax.random.randint(self.rngs.params(), (), 0, 2**30)))


class Objective(nnx.Module):
    """A backbone with the heads and other state that one way of training needs."""

    def __init__(self, setup: Setup):
        self.backbone, self.augmentation = setup.backbone, setup.augment
        self.backbone.trained_size = self.backbone.config.image_size
        self.backbone.carry({})  # What an earlier stage's learner knew will not fit the new features.

    def __call__(self, batch: Batch, train: Train) -> Metrics:
        """`loss` and any other figures to log. State other than parameters is updated in place."""
        raise NotImplementedError

    def views(self, batch: Batch, train: Train) -> Float[Array, "batch view size size 3"]:
        return augment(batch.pixels, batch.zoom, train.next_key(), self.augmentation)


def cross_entropy(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def classification(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Metrics:
    return {"loss": cross_entropy(logits, labels), "accuracy": 100 * (logits.argmax(-1) == labels).mean()}


def divergence(
    student: Float[Array, "*batch classes"], teacher: Float[Array, "*batch classes"], temperature: float
) -> Float[Array, ""]:
    """Hinton et al.'s loss for distillation: T² · KL(teacher ‖ student), of logits softened by T."""
    logs = jax.nn.log_softmax(student / temperature), jax.nn.log_softmax(teacher / temperature)
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(*logs).mean()
