"""Fits a few of the backbone's weights to the support."""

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
from fsljax.models.zooms import Images, over_zooms, resized

_TUNED = nnx.All(nnx.Param, lambda path, variable: variable.ndim == 1)  # Norms, gains and biases.
_ZOOM, _TURN, _LIGHT = 0.45, 0.2, 0.2  # The turn is in radians.
_FINER = 4 / 3  # Reading needs no gradient, so it can afford more pixels than tuning.


class Tuned(NamedTuple):
    weights: Any
    frozen: Adapted
    zoomed: Adapted  # On the tuned network, which zooms whatever the views are.
    vote: Float[Array, ""]  # Of the tuned network, against the frozen one's 1.


@register("tune")
class Tune(Learner):
    """Tunes the backbone's norms and biases on the support, and lets adapt read it before and after."""

    steps: Annotated[int, Between(1, 10_000)] = 30
    learning_rate: Positive = 2e-3
    size: Annotated[int, Between(1, 2048)] = 126  # Pixels a side in tuning.
    batch: Annotated[int, Between(4, 256)] = 50  # The loss holds its cube.
    kept: Share = 0.75  # Of each weight's change. Going part of the way back restores what was forgotten.
    vote: Weight = 1.0  # Of the tuned network, where the frozen one finds all photos alike.
    needs, normalizes, logits = Needs(readouts=True, pixels=True), True, True
    implies: ClassVar = {"views": "zooms"}

    def fit(self, task: Task) -> Tuned:
        optimizer = optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.steps, alpha=0.3))
        size = self._side(self.size, task.support)

        def loss(weights: Any, key: PRNGKeyArray) -> Array:
            batch_key, jitter_key = jax.random.split(key)
            rows = draw_batch(task.labels, task.way, batch_key, self.batch)
            images = resized(jitter(task.support.pixels[rows] / 255, jitter_key), size)
            return leave_one_out_loss(self._network(weights)(images), task.labels[rows], rows)

        def step(state: tuple[Any, Any], n: Array) -> tuple[tuple[Any, Any], None]:
            with jax.default_matmul_precision("default"), IN_LOOP(True):
                gradients = jax.grad(loss)(state[0], jax.random.fold_in(task.key, n))
            updates, moments = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        start = nnx.state(self.given.backbone, _TUNED)
        (weights, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jnp.arange(self.steps))
        weights = optax.incremental_update(weights, start, self.kept)
        seen = dataclasses.replace(task, support=self._seen(weights, task.support))
        # The support is now fitted almost exactly, so it cannot tell what to trust. The frozen network can.
        vote = self.vote * likeness(task.support.readouts[-1], task.labels)
        return Tuned(weights, Adapt().fit(task), Adapt().fit(seen), vote)

    def score(self, state: Tuned, query: Rows) -> Scores:
        tuned = Adapt().score(state.zoomed, self._seen(state.weights, query))
        return (state.vote * tuned + Adapt().score(state.frozen, query)) / (state.vote + 1)

    def familiarity(self, state: Tuned, query: Rows) -> Float[Array, " query"]:
        return Adapt().familiarity(state.frozen, query)

    def stand_in(self) -> Learner:
        return Adapt()

    def _side(self, size: float, rows: Rows) -> int:
        patch = self.given.backbone.min_size  # Pixels past the last whole one would be cut off.
        return min(max(round(size / patch), 1) * patch, rows.pixels.shape[1])

    def _network(self, weights: Any) -> Backbone:
        graph, state = nnx.split(self.given.backbone)
        return nnx.merge(graph, weights, nnx.filter_state(state, nnx.Not(_TUNED)), copy=True)

    def _seen(self, weights: Any, rows: Rows) -> Rows:
        """As the tuned network sees them."""
        network, size = self._network(weights), self._side(_FINER * self.size, rows)

        def read(pixels: Array) -> tuple[Array, ...]:
            return tuple(x.mean((0, 1)) for x in over_zooms(network.readouts, pixels[None] / 255, size))

        readouts = jax.lax.map(read, rows.pixels)
        return dataclasses.replace(rows, readouts=readouts, features=readouts[-1])


def jitter(images: Images, key: PRNGKeyArray) -> Images:
    """A zoom, a slight turn, brightness and contrast. A flip or a change of hue could change the class."""

    def one(image: Array, draws: Array) -> Array:
        zoom, angle, middle = 1 - _ZOOM * (draws[0] + 1) / 2, _TURN * draws[1], (len(image) - 1) / 2
        turn = jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]])
        grid = jnp.indices(image.shape[:2]) - middle
        places = zoom * jnp.einsum("ab,bij->aij", turn, grid) + middle * (
            1 + (1 - zoom) * draws[2:4, None, None]
        )

        def sample(plane: Array) -> Array:
            return jax.scipy.ndimage.map_coordinates(plane, list(places), order=1, mode="nearest")

        image = jax.vmap(sample, 2, 2)(image) * (1 + _LIGHT * draws[4])
        return jnp.clip(image + _LIGHT * draws[5] * (image - image.mean()), 0, 1)

    return jax.vmap(one)(images, jax.random.uniform(key, (len(images), 6), minval=-1))
