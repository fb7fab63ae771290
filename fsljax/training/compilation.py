"""Compiles a stage's step in the quickest arrangement that fits the device's memory."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from fsljax.config import RuntimeConfig
from fsljax.core import sharding
from fsljax.core.errors import is_out_of_memory
from fsljax.data.batches import Planner
from fsljax.data.feed import Feed, Inputs, placements
from fsljax.training import memory
from fsljax.training.objective import Metrics
from fsljax.training.step import State, TrainStep

logger = logging.getLogger(__name__)


class CompiledStep(NamedTuple):
    """A compiled training step, and the feed that supplies its inputs.

    `run(leaves, n, inputs)` crops the batch and trains on it. It returns the new leaves, n + 1 and the
    metrics. `leaves` is the `State` as a flat list, and the step's number `n` stays on the device, because
    flattening the state and sending a number at each step would take longer than a small network's step does.
    """

    run: jax.stages.Compiled
    feed: Feed
    rematerialized: bool  # Whether the backward pass recomputes activations, to save memory.


def compile_to_fit(
    name: str,
    make_step: Callable[[bool], TrainStep],
    state: State,
    planner: Planner,
    steps: int,
    runtime: RuntimeConfig,
) -> CompiledStep:
    """Returns the first compiled step that fits in memory, or raises `UserError` if none does.

    It tries each placement of the images, fastest first, which moves them off the device if the step needs
    their room. As a last resort it also rematerialises: the backward pass recomputes activations instead of
    keeping them.

    `make_step` is told whether to rematerialise, and `steps` is the number of steps that are left.
    """
    canvases, limit = planner.canvases(), sharding.device_memory()
    places = placements(canvases, steps * planner.stage.batch_size, runtime.images)
    attempts = [*((place, False) for place in places), (places[-1], True)]
    for place, rematerialize in attempts:
        feed = Feed(planner, canvases, place)
        try:
            run = _compile(make_step(rematerialize), state, feed)
        except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what does not fit.
            if rematerialize or not is_out_of_memory(error):
                raise
            continue
        needed = memory.needed_by(run)
        if needed <= limit:
            logger.info("%s: the images are %s, on canvases of %d × %d.", name, place, *canvases.shape)
            if rematerialize:
                logger.info("%s: recomputing activations in the backward pass, to fit in memory.", name)
            return CompiledStep(run, feed, rematerialize)
    raise memory.too_large(name, planner.stage, runtime, needed, limit)


def _compile(step: TrainStep, state: State, feed: Feed) -> jax.stages.Compiled:
    """Compiles cropping and training as one program, which overwrites the state that it is given."""
    leaves, structure = jax.tree.flatten(state)

    def run(leaves: list[Array], n: Int[Array, ""], inputs: Inputs) -> tuple[list[Array], Array, Metrics]:
        state, metrics = step(jax.tree.unflatten(structure, leaves), feed.batch(inputs, n), n)
        return jax.tree.leaves(state), n + 1, metrics

    everywhere = sharding.replicated()
    shapes: Any = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), (leaves, np.int32(0))
    )
    return jax.jit(run, out_shardings=everywhere, donate_argnums=0).lower(*shapes, feed.shapes()).compile()
