"""Rules for the operations that act on each element alone."""

import functools
import math
from collections.abc import Callable

import numpy as np
from jax.extend.core import JaxprEqn

from fsljax.onnx.graph import Node, Shape, Value
from fsljax.onnx.primitives.operands import (
    Operand,
    Unsupported,
    cast,
    elementwise,
    non_unit_axes,
    result_of,
    rule,
)


def _comparison(op: str) -> Callable[..., Node]:
    return functools.partial(elementwise, op, dtype=bool)


def _logical(op: str) -> Callable[..., Node]:
    return lambda *x: elementwise(op if x[0].dtype == bool else f"Bitwise{op}", *x)


def _select(which: Value, *cases: Value) -> Node:
    if which.dtype != bool:
        raise Unsupported("select_n by number")
    if cases[0].dtype == bool:  # ONNX Runtime has no Where of booleans.
        numbers = [cast(x, np.int32) if isinstance(x, Node) else x.astype(np.int32) for x in cases]
        return cast(_select(which, *numbers), bool)
    return elementwise("Where", which, cases[1], cases[0])


# ONNX has these primitives under the same name, with a capital letter.
_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul neg pow "
    "sign sin sinh sqrt sub tan tanh"
)
_ENTRYWISE: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(elementwise, name.title()) for name in _SAME_NAME.split()},
    **{name: _logical(name.title()) for name in ("and", "not", "or", "xor")},
    "eq": _comparison("Equal"),
    "ge": _comparison("GreaterOrEqual"),
    "gt": _comparison("Greater"),
    "le": _comparison("LessOrEqual"),
    "lt": _comparison("Less"),
    "ne": lambda x, y: elementwise("Not", _comparison("Equal")(x, y)),
    "is_finite": lambda x: _comparison("Less")(elementwise("Abs", x), math.inf),
    "add_any": functools.partial(elementwise, "Add"),
    "erfc": lambda x: elementwise("Sub", 1, elementwise("Erf", x)),
    "exp2": lambda x: elementwise("Pow", 2, x),
    "expm1": lambda x: elementwise("Sub", elementwise("Exp", x), 1),
    "log1p": lambda x: elementwise("Log", elementwise("Add", x, 1)),
    "logistic": functools.partial(elementwise, "Sigmoid"),
    "rsqrt": lambda x: elementwise("Reciprocal", elementwise("Sqrt", x)),
    "square": lambda x: elementwise("Mul", x, x),
    "select_n": _select,
}


def _aligned(x: Operand, shape: Shape) -> Value:
    """Reshapes an operand so that it broadcasts to `shape`.

    A constant gets as few axes as possible, since runtimes fuse only scalars and vectors.
    """
    layout = [x.shape[axis] if x.shape else 1 for axis in non_unit_axes(shape)]
    if isinstance(x.value, Node):
        return x.laid_out(layout)
    return x.laid_out(layout[min(non_unit_axes(tuple(layout)), default=len(layout)) :])


@rule(*_ENTRYWISE)
def _entrywise(eqn: JaxprEqn, *operands: Operand) -> Node:
    return _ENTRYWISE[eqn.primitive.name](*(_aligned(x, result_of(eqn).shape) for x in operands))


@rule("clamp")
def _clamp(eqn: JaxprEqn, *operands: Operand) -> Node:
    low, x, high = (_aligned(x, result_of(eqn).shape) for x in operands)
    raised = (
        elementwise("Max", x, low) if isinstance(x, Node) or isinstance(low, Node) else np.maximum(x, low)
    )
    return elementwise("Min", raised, high)


@rule("integer_pow")
def _integer_pow(eqn: JaxprEqn, x: Operand) -> Node:
    value, power = x.along(non_unit_axes(x.shape)), eqn.params["y"]
    return elementwise("Mul", value, value) if power == 2 else elementwise("Pow", value, power)


@rule("convert_element_type")
def _convert(eqn: JaxprEqn, x: Operand) -> Node:
    return cast(x.along(non_unit_axes(x.shape)), result_of(eqn).dtype)
