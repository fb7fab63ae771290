"""Fits a few of the backbone's weights to the support."""

import dataclasses
import functools
import logging
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive, Share, Weight
from fsljax.learners.adapt import Adapt, Adapted
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.discriminant import likeness
from fsljax.methods.episodic import aimless, draw_batch, leave_one_out_loss
from fsljax.methods.sphere import normalize
from fsljax.models import Backbone
from fsljax.models.cpu.looped import IN_LOOP

logger = logging.getLogger(__name__)

Images = Float[Array, "batch size size 3"]
_TUNED = nnx.All(nnx.Param, lambda path, variable: variable.ndim == 1)  # Norms, gains and biases.
_ZOOM, _TURN, _LIGHT = 0.3, 0.2, 0.2  # The turn is in radians.


class Tuned(NamedTuple):
    weights: Any
    turning: Bool[Array, ""]  # The classes have no way up.
    frozen: Adapted
    tuned: Adapted
    vote: Float[Array, ""]  # Of the tuned network, against the frozen one's 1.


@register("tune")
class Tune(Learner):
    """Tunes the backbone's norms and biases on the support, and lets adapt read it before and after."""

    steps: Annotated[int, Between(1, 10_000)] = 60
    learning_rate: Positive = 1.5e-3
    size: Annotated[int, Between(1, 2048)] = 126  # The tuned network sees at most this many pixels a side.
    batch: Annotated[int, Between(4, 256)] = 20  # The loss holds its cube.
    kept: Share = 0.75  # Of each weight's change. Going part of the way back restores what was forgotten.
    vote: Weight = 2.0  # Of the tuned network, where the frozen one finds all photos alike.
    turns: bool = True  # Quarter turns, if the support shows no way up.
    needs, normalizes, logits = Needs(readouts=True, pixels=True), True, True
    implies: ClassVar = {"views": "whole"}

    def fit(self, task: Task) -> Tuned:
        optimizer = optax.adam(optax.cosine_decay_schedule(self.learning_rate, self.steps, alpha=0.3))
        start = nnx.state(self.given.backbone, _TUNED)
        turning = self._may_turn(start, task) if self.turns else jnp.array(False)

        def loss(weights: Any, key: PRNGKeyArray) -> tuple[Array, Array]:
            batch_key, turn_key, jitter_key = jax.random.split(key, 3)
            rows = draw_batch(task.labels, task.way, batch_key, self.batch)
            quarters = turning * jax.random.randint(turn_key, rows.shape, 0, 4)
            images = jitter(jax.vmap(_turned)(self._shrunk(task.support.pixels[rows]), quarters), jitter_key)
            readouts = self._network(weights).readouts(images)
            *earlier, last = (leave_one_out_loss(x, task.labels[rows], rows) for x in readouts)
            return last + sum(earlier) / (2 * max(len(earlier), 1)), last

        def step(state: tuple[Any, Any], n: Array) -> tuple[tuple[Any, Any], None]:
            with jax.default_matmul_precision("default"), IN_LOOP(True):
                gradients, value = jax.grad(loss, has_aux=True)(state[0], jax.random.fold_in(task.key, n))
            jax.debug.callback(_report, n + 1, self.steps, value)
            updates, moments = optimizer.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        (weights, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jnp.arange(self.steps))
        weights = optax.incremental_update(weights, start, self.kept)
        # The support is now fitted almost exactly, so it cannot tell what to trust. The frozen network can.
        vote = self.vote * likeness(task.support.readouts[-1], task.labels)
        seen = dataclasses.replace(task, support=self._seen(weights, turning, task.support))
        frozen = Adapt().fit(task)
        return Tuned(weights, turning, frozen, Adapt().fit(seen)._replace(sharpness=frozen.sharpness), vote)

    def score(self, state: Tuned, query: Rows) -> Scores:
        tuned = Adapt().score(state.tuned, self._seen(state.weights, state.turning, query))
        return (state.vote * tuned + Adapt().score(state.frozen, query)) / (state.vote + 1)

    def familiarity(self, state: Tuned, query: Rows) -> Float[Array, " query"]:
        return Adapt().familiarity(state.frozen, query)

    def stand_in(self) -> Learner:
        return Adapt()

    def _may_turn(self, weights: Any, task: Task) -> Bool[Array, ""]:
        # Means shift with the light and the patch grid even where nothing has a way up. Correlations do not.
        correlations = self._readouts(weights, task.support, jnp.array([True, True]))[1::2]
        changes = [normalize(x[:, 1]) - normalize(x[:, 0]) for x in correlations]
        turning = aimless(changes, task.labels, task.way) if changes else jnp.array(False)
        jax.debug.callback(_report_turns, turning)
        return turning

    def _shrunk(self, pixels: UInt8[Array, "batch side side 3"]) -> Images:
        size = min(max(self.size, self.given.backbone.min_size), pixels.shape[1])
        return jax.image.resize(pixels / 255, (len(pixels), size, size, 3), "bilinear")

    def _network(self, weights: Any) -> Backbone:
        graph, state = nnx.split(self.given.backbone)
        return nnx.merge(graph, weights, nnx.filter_state(state, nnx.Not(_TUNED)), copy=True)

    def _seen(self, weights: Any, turning: Bool[Array, ""], rows: Rows) -> Rows:
        """As the tuned network sees them, from all four sides if they have no way up."""
        wanted = (jnp.arange(4) == 0) | turning
        readouts = tuple(x.sum(1) / wanted.sum() for x in self._readouts(weights, rows, wanted))
        return dataclasses.replace(rows, readouts=readouts, features=readouts[-1])

    def _readouts(
        self, weights: Any, rows: Rows, wanted: Bool[Array, " turn"]
    ) -> tuple[Float[Array, "row turn _"], ...]:
        """After each number of quarter turns. Those that are not wanted cost nothing, and give zeros."""

        def read(image: Array) -> tuple[Array, ...]:
            return tuple(x[0] for x in self._network(weights).readouts(image[None]))

        def each_turn(pixels: Array) -> tuple[Array, ...]:
            image = self._shrunk(pixels[None])[0]
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(read, image))
            return jax.lax.map(
                lambda turn: jax.lax.cond(wanted[turn], read, lambda _: zeros, _turned(image, turn)),
                jnp.arange(len(wanted)),
            )

        return jax.lax.map(each_turn, rows.pixels)


def _turned(image: Float[Array, "size size 3"], quarters: Int[Array, ""]) -> Float[Array, "size size 3"]:
    return jax.lax.switch(quarters, [functools.partial(jnp.rot90, k=k) for k in range(4)], image)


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


def _report(step: Any, steps: Any, loss: Any) -> None:
    if step % 5 == 0 or step in (1, steps):
        logger.info("Tuning: step %d of %d, loss %.3f", step, steps, loss)


def _report_turns(turning: Any) -> None:
    if turning:
        logger.info(
            "No class shows a way up, so photos are turned too. To forbid that, use tune:turns=false."
        )
