"""Builds the optimiser, and the training step that all objectives share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Int

from fsljax.config import OptimizerConfig, Precision, TrainConfig
from fsljax.core.errors import UserError
from fsljax.core.user_code import where_raised
from fsljax.data.batches import Batch
from fsljax.models import Backbone
from fsljax.models.flax_layers import in_eval_mode, in_mode
from fsljax.models.layers import TrainContext
from fsljax.models.precision import extraction_dtype
from fsljax.training.frozen import stage_weights
from fsljax.training.objective import TRAINED, Metrics, Objective


class State(NamedTuple):
    """The arrays that a training step takes and returns, and that a checkpoint stores."""

    params: nnx.State  # The weights that the optimiser trains.
    rest: nnx.State  # All other variables: BatchNorm's statistics, queues, memories and frozen weights.
    optimizer: Any  # Optax's state, such as the momentum.


TrainStep = Callable[[State, Batch, Int[Array, ""]], tuple[State, Metrics]]


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """Returns the learning rate as a function of the step: any linear warm-up, then the chosen schedule."""
    rate, warmup = config.learning_rate, min(config.warmup_steps, steps - 1)
    drops = [round(at * steps) for at in config.milestones]
    # These schedules count steps from the end of the warm-up, but milestones count from the stage's start.
    main = {
        "cosine": optax.cosine_decay_schedule(rate, steps - warmup),
        "constant": optax.constant_schedule(rate),
        "step": lambda n: rate * config.decay ** sum(n + warmup >= drop for drop in drops),
    }[config.schedule]
    return optax.join_schedules([lambda n: rate * (n + 1) / warmup, main], [warmup]) if warmup else main


def make_optimizer(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Returns the optimiser. AdamW decouples weight decay, and the others add it to the gradient."""
    if config.name == "adamw":
        return optax.adamw(schedule, weight_decay=config.weight_decay)
    descent = (
        optax.adam(schedule)
        if config.name == "adam"
        else optax.sgd(schedule, config.momentum, config.nesterov)
    )
    return optax.chain(optax.add_decayed_weights(config.weight_decay), descent)


def _in_head(path: tuple[Any, ...]) -> bool:
    """Returns whether the weight at `path` belongs to a head or a learner, and so gets `head_factor`."""
    return path[0].key != "backbone" or path[1].key == "learner_weights"


def make_step(
    objective: Objective,
    config: OptimizerConfig,
    steps: int,
    seed: int,
    precision: Precision,
    rematerialize: bool = False,
) -> TrainStep:
    """Returns the pure function `step(state, batch, n)`, which gives the new state and the metrics.

    Its randomness depends only on the seed and the step's number `n`, so a resumed run repeats exactly. With
    `rematerialize`, the backward pass recomputes the backbone's activations, to save memory.
    """
    schedule = make_schedule(config, steps)
    optimizer = make_optimizer(config, schedule)
    # These settings apply only within the step, so they are made on a copy of the objective.
    template = in_eval_mode(nnx.clone(objective))
    for _, module in nnx.iter_graph(template):
        if isinstance(module, Backbone):
            module.dtype = extraction_dtype(precision)
            module.frozen_stages, module.rematerialize = config.frozen_stages, rematerialize
    graph = nnx.graphdef(template)
    trained = _trained(objective, config)

    def step(state: State, batch: Batch, n: Int[Array, ""]) -> tuple[State, Metrics]:
        def loss(params: nnx.State) -> tuple[Array, tuple[Metrics, nnx.State]]:
            model = nnx.merge(graph, params, state.rest, copy=True)
            train = TrainContext(key=jax.random.fold_in(jax.random.key(seed), n), step=n)
            exact = precision == "float32"
            with (
                jax.default_matmul_precision("highest" if exact else None),
                in_mode(model, train),
                _checking_indices(objective, batch),
            ):
                metrics = model(batch, train)
            _check_metrics(objective, metrics)
            return metrics["loss"], (metrics, nnx.state(model, nnx.Not(trained)))

        gradients, (metrics, rest) = jax.grad(loss, has_aux=True)(state.params)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        updates = jax.tree.map_with_path(
            lambda path, x: config.head_factor * x if _in_head(path) else x, updates
        )
        params = optax.apply_updates(state.params, updates)
        return State(params, rest, optimizer_state), metrics | {"learning_rate": schedule(n)}

    return step


def _check_metrics(objective: Objective, metrics: object) -> None:
    """Refuses an objective's result unless it is a dict of scalars that includes `loss`."""
    name = type(objective).__name__
    if not isinstance(metrics, dict) or "loss" not in metrics:
        raise UserError(f'{name} must return a dict with the key "loss", as in {{"loss": loss}}.')
    for key, value in metrics.items():
        if shape := jnp.shape(value):
            raise UserError(
                f'{name} returned "{key}" with the shape {shape}. Return a scalar, such as its mean.'
            )


@contextlib.contextmanager
def _checking_indices(objective: Objective, batch: Batch) -> Iterator[None]:
    """Refuses a constant index that is out of range, which JAX would otherwise clamp without a word.

    The check happens while the step is traced, so the compiled step is the same.
    """
    before = jax.config.values["jax_check_static_indices"]
    jax.config.update("jax_check_static_indices", True)
    try:
        yield
    except IndexError as error:
        message = f"{where_raised(error, objective)}: {str(error).partition(' (')[0]}."
        views = batch.pixels.shape[1]
        if f"with size {views}." in message:
            message += (
                f" If that is a view: each image has {views}. Override `views()` in the objective's config."
            )
        raise UserError(message) from error
    finally:
        jax.config.update("jax_check_static_indices", before)


def trace_step(objective: Objective, stage: TrainConfig) -> None:
    """Traces one step without compiling or running it, which raises any error in its shapes or indices."""
    rows, views, size = stage.batch_size, stage.objective.views(), objective.backbone.config.image_size
    batch = Batch(
        pixels=jnp.zeros((rows, views, size, size, 3), jnp.uint8),
        zoom=jnp.ones((rows, views)),
        labels=jnp.zeros(rows, jnp.int32),
        indices=jnp.zeros(rows, jnp.int32),
    )
    step = make_step(objective, stage.optimizer, steps=1, seed=0, precision="float32")
    jax.eval_shape(step, first_state(objective, stage.optimizer), batch, jnp.int32(0))


def first_state(objective: Objective, config: OptimizerConfig) -> State:
    """Returns the state before the first step, as arrays on the host."""
    variables = nnx.state(in_eval_mode(nnx.clone(objective)))
    params, rest = nnx.split_state(variables, _trained(objective, config), ...)
    optimizer = make_optimizer(config, make_schedule(config, steps=1))
    # Copies, because a momentum encoder starts with the backbone's arrays and each can be donated only once.
    return jax.tree.map(np.array, State(params, rest, jax.jit(optimizer.init)(params)))


def _trained(objective: Objective, config: OptimizerConfig) -> nnx.filterlib.Filter:
    """Returns a filter that selects the weights to train, leaving out frozen networks and frozen stages."""
    frozen = {("backbone", *path) for path in stage_weights(objective.backbone, config.frozen_stages)}
    return nnx.All(TRAINED, lambda path, _: path not in frozen)
