"""Counts the floating-point operations (FLOPs) that a backbone spends on an image.

A multiply-add of a matrix product or a convolution is two FLOPs. Elementwise work is not counted.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from fsljax.features.embed import Readout
from fsljax.models import Backbone

_LEAST_STEP = 4  # The smallest step, in pixels, between the sizes that `largest_size` tries.


def pass_flops(backbone: Backbone, size: int, readout: Readout | None = None) -> int:
    """Returns the FLOPs of one forward pass over a square image of `size` pixels a side.

    The pass is traced and not run. Work that does not depend on the pixels is left out.
    """
    graph, state = nnx.split(backbone)
    leaves, tree = jax.tree.flatten(state)
    return _traced(graph, tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), size, readout)


def largest_size(backbone: Backbone, flops: float, readout: Readout | None = None) -> int:
    """Returns the largest input size that costs at most `flops`, or 0 if none does.

    The size is a whole number of patches or pooling windows.
    """
    step, own = max(backbone.min_size, _LEAST_STEP), backbone.config.image_size
    # Cost is nearly in proportion to area, so the walk from this guess takes few traces.
    size = int(own * math.sqrt(flops / pass_flops(backbone, own))) // step * step
    while pass_flops(backbone, size + step, readout) <= flops:
        size += step
    while size and pass_flops(backbone, size, readout) > flops:
        size -= step
    return size


def read_out(backbone: Backbone, pixels: jax.Array, readout: Readout | None) -> jax.Array:
    return readout(backbone, pixels) if readout else backbone(pixels)


@functools.lru_cache(maxsize=256)
def _traced(graph: nnx.GraphDef, tree: Any, leaves: tuple, size: int, readout: Readout | None) -> int:
    def forward(pixels: jax.Array, leaves: tuple) -> jax.Array:
        return read_out(nnx.merge(graph, tree.unflatten(leaves)), pixels, readout)

    jaxpr = jax.make_jaxpr(forward)(jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32), leaves).jaxpr
    from_pixels, total = {id(jaxpr.invars[0])}, 0
    for equation in jaxpr.eqns:
        if not from_pixels.isdisjoint(map(id, equation.invars)):
            from_pixels.update(map(id, equation.outvars))
            total += _flops(equation)
    return total


def _flops(equation: Any) -> int:
    """Returns the FLOPs of one equation of a jaxpr, including those of any jaxprs inside it."""
    params = equation.params
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    elif equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    elif params.get("branches_platforms"):  # Count the last, default branch, and not the CPU's own algorithm.
        return sum(map(_flops, params["branches"][-1].jaxpr.eqns))
    else:
        once = sum(_flops(inner) for jaxpr in core.jaxprs_in_params(params) for inner in jaxpr.eqns)
        return once * params.get("length", 1)  # A scan runs its body `length` times.
    return 2 * terms * equation.outvars[0].aval.size
