"""`tune`, which fine-tunes a few of the backbone's weights on the support set.

Adam trains the backbone's one-dimensional parameters on augmented support images. `adapt` is then fitted
twice, to the readouts of the frozen network and to those of the tuned one, and a query's score is a weighted
mean of the two scores.
"""

import dataclasses
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive, Share, Weight
from fsljax.learners.adapt import Adapt, Adapted
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.discriminant import likeness
from fsljax.methods.episodic import draw_batch, leave_one_out_loss
from fsljax.models import Backbone
from fsljax.models.cpu.looped import IN_LOOP
from fsljax.models.zooms import ImageBatch, over_zooms, resized

_TUNED = nnx.All(nnx.Param, lambda path, variable: variable.ndim == 1)  # Norms, gains and biases.
_MAX_ZOOM = 0.45  # The largest share of an image's side that augmentation crops away.
_MAX_ROTATION = 0.2  # In radians.
_MAX_LIGHTING = 0.2  # The largest relative change of brightness, and of contrast.
_INFERENCE_SCALE = 4 / 3  # Inference needs no gradient, so it can afford a larger input than tuning.


class Tuned(NamedTuple):
    """The fitted state of `Tune`."""

    weights: Any  # The tuned parameters, as an `nnx.State`.
    frozen: Adapted  # `adapt`, fitted to the frozen network.
    zoomed: Adapted  # `adapt`, fitted to the tuned network, which averages over zooms whatever the views are.
    vote: Float[Array, ""]  # The tuned network's weight in the ensemble. The frozen network's weight is 1.


@register("tune")
class Tune(Learner):
    """Fine-tunes the backbone's norms and biases, and averages adapt on the tuned and frozen networks."""

    steps: Annotated[int, Between(1, 10_000)] = 30
    learning_rate: Positive = 2e-3
    size: Annotated[int, Between(1, 2048)] = 126  # The side of the images during tuning, in pixels.
    batch: Annotated[int, Between(4, 256)] = 50  # The loss's memory grows with the cube of this.
    # Weight interpolation: the share of each weight's change that is kept. Going part of the way back to the
    # pretrained weights restores what tuning made the network forget.
    kept: Share = 0.75
    # The tuned network's ensemble weight, against 1 for the frozen network. It is multiplied by `likeness`,
    # so it applies in full only if the frozen network finds all the support images alike.
    vote: Weight = 1.0
    needs = Needs(readouts=True, pixels=True)
    normalizes = True
    logits = True
    implies: ClassVar = {"views": "focus-zooms"}

    def fit(self, task: Task) -> Tuned:
        optimizer = optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.steps, alpha=0.3))
        size = self._side(self.size, task.support)

        def loss(weights: Any, key: PRNGKeyArray) -> Array:
            batch_key, jitter_key = jax.random.split(key)
            rows = draw_batch(task.labels, task.way, batch_key, self.batch)
            images = resized(jitter(task.support.pixels[rows] / 255, jitter_key), size)
            return leave_one_out_loss(self._network(weights)(images), task.labels[rows], rows)

        def step(state: tuple[Any, Any], n: Array) -> tuple[tuple[Any, Any], None]:
            weights, moments = state
            with jax.default_matmul_precision("default"), IN_LOOP(True):
                gradients = jax.grad(loss)(weights, jax.random.fold_in(task.key, n))
            updates, moments = optimizer.update(gradients, moments)
            return (optax.apply_updates(weights, updates), moments), None

        start = nnx.state(self.given.backbone, _TUNED)
        (weights, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jnp.arange(self.steps))
        weights = optax.incremental_update(weights, start, self.kept)
        tuned_task = dataclasses.replace(task, support=self._seen(weights, task.support))
        # The tuned network fits the support almost exactly, so its accuracy there cannot tell how far to
        # trust it. Its weight therefore comes from the frozen network's features.
        vote = self.vote * likeness(task.support.untransformed, task.labels)
        return Tuned(weights=weights, frozen=Adapt().fit(task), zoomed=Adapt().fit(tuned_task), vote=vote)

    def score(self, state: Tuned, query: Rows) -> Scores:
        tuned = Adapt().score(state.zoomed, self._seen(state.weights, query))
        return (state.vote * tuned + Adapt().score(state.frozen, query)) / (state.vote + 1)

    def familiarity(self, state: Tuned, query: Rows) -> Float[Array, " query"]:
        return Adapt().familiarity(state.frozen, query)

    def stand_in(self) -> Learner:
        return Adapt()

    def _side(self, size: float, rows: Rows) -> int:
        """Rounds `size` to a whole number of patches, and limits it to the side of `rows.pixels`."""
        patch = self.given.backbone.min_size  # Pixels past the last whole patch would be cut off.
        return min(max(round(size / patch), 1) * patch, rows.pixels.shape[1])

    def _network(self, weights: Any) -> Backbone:
        """Returns a copy of the backbone in which `weights` replace the tuned parameters."""
        graph, state = nnx.split(self.given.backbone)
        return nnx.merge(graph, weights, nnx.filter_state(state, nnx.Not(_TUNED)), copy=True)

    def _seen(self, weights: Any, rows: Rows) -> Rows:
        """Returns `rows` with the tuned network's readouts and features, averaged over upright zooms."""
        network = self._network(weights)
        size = self._side(_INFERENCE_SCALE * self.size, rows)

        def read(pixels: Array) -> tuple[Array, ...]:
            return tuple(x.mean((0, 1)) for x in over_zooms(network.readouts, pixels[None] / 255, size))

        readouts = jax.lax.map(read, rows.pixels)
        return dataclasses.replace(rows, readouts=readouts, features=readouts[-1])


def jitter(images: ImageBatch, key: PRNGKeyArray) -> ImageBatch:
    """Augments each image with a random zoom, shift, slight rotation, brightness and contrast.

    It applies no flip and no change of hue, because those could change the image's class.
    """

    def one(image: Array, draws: Array) -> Array:
        # The six draws lie in [-1, 1]: zoom, angle, two shifts, brightness and contrast.
        zoom = 1 - _MAX_ZOOM * (draws[0] + 1) / 2
        angle = _MAX_ROTATION * draws[1]
        middle = (len(image) - 1) / 2
        rotation = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
        grid = jnp.indices(image.shape[:2]) - middle
        offsets = zoom * jnp.einsum("ab,bij->aij", rotation, grid)
        coordinates = offsets + middle * (1 + (1 - zoom) * draws[2:4, None, None])

        def sample(plane: Array) -> Array:
            return jax.scipy.ndimage.map_coordinates(plane, list(coordinates), order=1, mode="nearest")

        image = jax.vmap(sample, 2, 2)(image) * (1 + _MAX_LIGHTING * draws[4])
        return jnp.clip(image + _MAX_LIGHTING * draws[5] * (image - image.mean()), 0, 1)

    return jax.vmap(one)(images, jax.random.uniform(key, (len(images), 6), minval=-1))
