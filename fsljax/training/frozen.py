"""Finds the weights that a backbone's first stages use, so that training can freeze them.

Training computes no gradient for those weights, which also spares the backward pass through those stages.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from fsljax.core.errors import UserError
from fsljax.models import Backbone


def check_frozen(backbone: Backbone, count: int) -> None:
    """Raises `UserError` if the backbone has fewer than `count` stages."""
    if not count:
        return
    lists_stages = type(backbone).stages is not Backbone.stages
    stages = len(backbone.stages()) if lists_stages else 0
    if count > stages:
        raise UserError(
            f"optimizer.frozen_stages is {count}, but {backbone.config.name} has {stages} stages."
        )


def stage_weights(backbone: Backbone, count: int) -> set[tuple[Any, ...]]:
    """Returns the paths of the weights that the first `count` stages use.

    A stage may be any function, so the weights are found by tracing the stages and seeing which inputs are
    read.
    """
    check_frozen(backbone, count)
    if not count:
        return set()
    graph, state = nnx.split(backbone)
    size = backbone.config.image_size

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
