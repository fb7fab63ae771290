"""Rules for the operations that reduce or accumulate along axes."""

import numpy as np
from jax.extend.core import JaxprEqn

from fsljax.onnx.graph import Node, integers, node
from fsljax.onnx.primitives.operands import Operand, cast, non_unit_axes, result_of, rule

_REDUCTIONS = {"sum": "Sum", "max": "Max", "min": "Min", "prod": "Prod", "or": "Max", "and": "Min"}


@rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(eqn: JaxprEqn, x: Operand) -> Node:
    axes = non_unit_axes(x.shape)
    value = x.along(axes)
    places = [place + 1 for place, axis in enumerate(axes) if axis in eqn.params["axes"]]
    if not places:
        return value
    op = "Reduce" + _REDUCTIONS[eqn.primitive.name.removeprefix("reduce_")]
    layout = [x.shape[axis] for axis in axes if axis not in eqn.params["axes"]]
    numbers = cast(value, np.int32) if value.dtype == bool else value
    return cast(node(op, [numbers, integers(places)], layout, keepdims=0), value.dtype)


@rule("argmax", "argmin")
def _arg(eqn: JaxprEqn, x: Operand) -> Node:
    (axis,) = eqn.params["axes"]
    op = "Arg" + eqn.primitive.name.removeprefix("arg").title()
    value = x.along([*non_unit_axes(x.shape, [a for a in range(len(x.shape)) if a != axis]), axis])
    found = node(op, [cast(value, np.float32)], value.layout[:-1], np.int64, axis=-1, keepdims=0)
    return cast(found, result_of(eqn).dtype)


@rule("cumsum")
def _cumsum(eqn: JaxprEqn, x: Operand) -> Node:
    axis, reverse = integers(eqn.params["axis"] + 1), int(eqn.params["reverse"])
    return node("CumSum", [x.laid_out(x.shape), axis], x.shape, reverse=reverse)
