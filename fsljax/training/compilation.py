"""Compiles a stage's step in the quickest arrangement that fits the device's memory."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from fsljax.config import RuntimeConfig
from fsljax.core import sharding
from fsljax.data.batches import Planner
from fsljax.data.feed import Feed, Inputs, placements
from fsljax.training import memory
from fsljax.training.objective import Metrics
from fsljax.training.step import State, Step

logger = logging.getLogger(__name__)


class CompiledStep(NamedTuple):
    """`run(leaves, n, inputs)` crops and trains, and returns the new leaves, n + 1 and the metrics.

    The state is passed as a flat list, and the step's number stays on the device. Flattening the state and
    sending a number at each step would take longer than a small network's step does.
    """

    run: jax.stages.Compiled
    feed: Feed
    rematerialized: bool


def compile_to_fit(
    name: str,
    make_step: Callable[[bool], Step],
    state: State,
    planner: Planner,
    steps: int,
    runtime: RuntimeConfig,
) -> CompiledStep:
    """Moves the images off the device if the step needs their room, and rematerialises if it needs more.

    `make_step` is told whether to rematerialise, and `steps` is how many steps are left.
    """
    canvases, limit = planner.canvases(), sharding.device_memory()
    places = placements(canvases, steps * planner.stage.batch_size, runtime.images)
    attempts = [*((place, False) for place in places), (places[-1], True)]
    for place, rematerialize in attempts:
        feed = Feed(planner, canvases, place)
        try:
            run = _compile(make_step(rematerialize), state, feed)
        except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses what does not fit.
            if rematerialize or not memory.is_exhausted(error):
                raise
            continue
        if (needed := memory.needed_by(run)) <= limit:
            if rematerialize:
                logger.info("%s: recomputing activations in the backward pass, to fit in memory.", name)
            return CompiledStep(run, feed, rematerialize)
    raise memory.too_large(name, planner.stage, runtime, needed, limit)


def _compile(step: Step, state: State, feed: Feed) -> jax.stages.Compiled:
    leaves, structure = jax.tree.flatten(state)

    def run(leaves: list[Array], n: Int[Array, ""], inputs: Inputs) -> tuple[list[Array], Array, Metrics]:
        state, metrics = step(structure.unflatten(leaves), feed.batch(inputs, n), n)
        return jax.tree.leaves(state), n + 1, metrics

    everywhere = sharding.replicated()
    shapes: Any = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), (leaves, np.int32(0))
    )
    return jax.jit(run, out_shardings=everywhere, donate_argnums=0).lower(*shapes, feed.shapes()).compile()
