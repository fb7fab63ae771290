"""The interface between the training loop and a training objective, and the losses that objectives share."""

import dataclasses

import jax
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from fsljax.config import AugmentConfig
from fsljax.data.augment import augment
from fsljax.data.batches import Batch
from fsljax.models import Backbone, build_backbone
from fsljax.models.layers import TrainContext

Metrics = dict[str, Float[Array, ""]]

# The optimiser leaves alone whatever an objective keeps in an attribute named `frozen`.
TRAINED = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen")))


@dataclasses.dataclass(frozen=True)
class Setup:
    """The inputs from which an objective is built."""

    backbone: Backbone  # It holds the weights that the earlier stage left, if there was one.
    classes: int  # The number of training classes.
    images: int  # The number of training images.
    augment: AugmentConfig
    rngs: nnx.Rngs
    earlier: "Objective | None" = None  # The earlier stage's objective, which may serve as a teacher.

    def student(self, fresh: bool) -> Backbone:
        """Returns a student for distillation: a new random backbone if `fresh`, and otherwise a copy."""
        if not fresh:
            return nnx.clone(self.backbone)
        return build_backbone(self.backbone.config, int(jax.random.randint(self.rngs.params(), (), 0, 2**30)))


class Objective(nnx.Module):
    """A backbone with the heads and other state that one way of training needs."""

    def __init__(self, setup: Setup):
        self.backbone, self.augmentation = setup.backbone, setup.augment
        self.backbone.trained_size = self.backbone.config.image_size
        self.backbone.carry({})  # An earlier stage's learner weights would not fit the new features.

    def __call__(self, batch: Batch, train: TrainContext) -> Metrics:
        """Returns the scalar `loss` for one batch, and any other metrics to log, by name.

        State other than parameters, such as a queue, is updated in place.
        """
        raise NotImplementedError

    def views(self, batch: Batch, train: TrainContext) -> Float[Array, "batch view size size 3"]:
        """Returns the batch's crops after augmentation, ready for the backbone."""
        return augment(batch.pixels, batch.zoom, train.next_key(), self.augmentation)


def cross_entropy(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Float[Array, ""]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def classification(logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Metrics:
    """Returns the mean cross-entropy as `loss`, and the `accuracy` in percent."""
    return {"loss": cross_entropy(logits, labels), "accuracy": 100 * (logits.argmax(-1) == labels).mean()}


def divergence(
    student: Float[Array, "*batch classes"], teacher: Float[Array, "*batch classes"], temperature: float
) -> Float[Array, ""]:
    """Returns Hinton et al.'s distillation loss, T² · KL(teacher ‖ student), for logits divided by T."""
    log_student = jax.nn.log_softmax(student / temperature)
    log_teacher = jax.nn.log_softmax(teacher / temperature)
    return temperature**2 * optax.losses.kl_divergence_with_log_targets(log_student, log_teacher).mean()
