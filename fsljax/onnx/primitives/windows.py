"""Rules for the operations that slide a window over a map: convolution and pooling."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from fsljax.onnx.graph import Node, node, reshaped, transposed
from fsljax.onnx.primitives.operands import Operand, Unsupported, elementwise, non_unit_axes, result_of, rule


def _pads(padding: Sequence[Sequence[int]]) -> list[int]:
    """Reorders JAX's (low, high) pairs as ONNX wants them: all the lows, then all the highs."""
    return np.array(padding).T.ravel().tolist()


@rule("conv_general_dilated")
def _convolve(eqn: JaxprEqn, x: Operand, kernel: Operand) -> Node:
    params, shape = eqn.params, result_of(eqn).shape
    (batch, *inputs), weights, (_, *outputs) = params["dimension_numbers"]
    unusual = max(x.shape[batch], params["batch_group_count"], *params["lhs_dilation"]) > 1
    if unusual or isinstance(kernel.value, Node) or min(pads := _pads(params["padding"])) < 0:
        raise Unsupported("a convolution that is transposed, crops, or is not of one map with fixed weights")
    y = node(
        "Conv",
        [x.along(inputs), kernel.along(weights)],
        [shape[axis] for axis in outputs],
        strides=list(params["window_strides"]),
        pads=pads,
        dilations=list(params["rhs_dilation"]),
        group=params["feature_group_count"],
    )
    return transposed(y, np.argsort(outputs).tolist())


@rule("reduce_window_max", "reduce_window_sum")
def _pool(eqn: JaxprEqn, x: Operand) -> Node:
    params, shape = eqn.params, result_of(eqn).shape
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    space = [a for a in range(len(shape)) if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if not space:
        return x.along(non_unit_axes(x.shape))
    dilated = max(*params["base_dilation"], *params["window_dilation"]) > 1
    if dilated or len(space) > 3 or not all(0 <= pad < window[a] for a in space for pad in padding[a]):
        raise Unsupported("pooling that is dilated, over four axes, or padded by a whole window")
    others = non_unit_axes(shape, [axis for axis in range(len(shape)) if axis not in space])
    axes, channels = [*others, *space], math.prod(shape[axis] for axis in others)
    value = reshaped(x.along(axes), [channels, *(x.shape[axis] for axis in space)])
    layout, sides = [channels, *(shape[axis] for axis in space)], [window[axis] for axis in space]
    how = {"strides": [strides[axis] for axis in space], "pads": _pads([padding[axis] for axis in space])}
    if eqn.primitive is jax.lax.reduce_window_max_p:
        y = node("MaxPool", [value], layout, kernel_shape=sides, **how)
    else:
        means = node("AveragePool", [value], layout, kernel_shape=sides, count_include_pad=1, **how)
        y = elementwise("Mul", means, math.prod(sides))
    return transposed(reshaped(y, [shape[axis] for axis in axes]), np.argsort(axes).tolist())
