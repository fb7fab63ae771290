"""Which weights a backbone's first stages use. Training leaves them out, and so their backward pass too."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.models import Backbone


def check_frozen(backbone: Backbone, count: int) -> None:
    if count and count > (
        stages := 0 if type(backbone).stages is Backbone.stages else len(backbone.stages())
    ):
        raise UserError(
            f"optimizer.frozen_stages is {count}, but {backbone.config.name} has {stages} stages."
        )


def stage_weights(backbone: Backbone, count: int) -> set[tuple[Any, ...]]:
    """Their paths. A stage is any function, so they are found by tracing it."""
    check_frozen(backbone, count)
    if not count:
        return set()
    (graph, state), size = nnx.split(backbone), backbone.config.image_size

    def first_stages(state: nnx.State) -> jax.Array:
        model = nnx.merge(graph, state)
        x = model.standardize(jnp.zeros((1, size, size, 3)))
        for stage in model.stages()[:count]:
            x = stage(x, None)
        return x

    program = jax.make_jaxpr(first_stages)(state).jaxpr
    read = {id(value) for equation in program.eqns for value in equation.invars}
    leaves = zip(jax.tree.leaves_with_path(state), program.invars, strict=True)
    return {tuple(key.key for key in path if hasattr(key, "key")) for (path, _), v in leaves if id(v) in read}
