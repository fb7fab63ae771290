"""The rules that translate JAX's primitives into ONNX operations.

A rule sees the shapes for a single image, and drops their axes of size 1 wherever it can. The graph adds a
leading batch axis instead. So [1, height, width, channel] becomes the usual batch of feature maps, and no
rule mixes images.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from onnx import helper

from fsljax.onnx.fusion import fused
from fsljax.onnx.graph import Node, Shape, Value, integers, node, reshaped, transposed


class Unsupported(Exception):
    """An operation cannot be written as ONNX. The message names the operation."""


class Operand(NamedTuple):
    """An input of a JAX equation: its node or constant, and the shape that JAX gives it."""

    value: Value  # A node's layout may be any shape with as many elements as `shape`.
    shape: Shape

    def laid_out(self, layout: Sequence[int]) -> Any:
        """Returns the value, reshaped to `layout`."""
        return reshaped(self.value, layout) if isinstance(self.value, Node) else self.value.reshape(layout)

    def along(self, axes: Sequence[int]) -> Any:
        """Returns the value with only these axes, in this order. The other axes must have size 1."""
        kept = sorted(axes)
        x = self.laid_out([self.shape[axis] for axis in kept])
        order = [kept.index(axis) for axis in axes]
        return transposed(x, order) if isinstance(x, Node) else x.transpose(order)


ConversionRule = Callable[..., Node | list[Node]]  # A rule takes an equation and its operands.
R = TypeVar("R", bound=ConversionRule)
RULES: dict[str, ConversionRule] = {}


def widened(dtype: Any) -> np.dtype:
    """Maps every floating-point dtype to float32. The file uses float32 even if the network does not."""
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)


def _rule(*names: str) -> Callable[[R], R]:
    def add(rule: R) -> R:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return add


def _result(eqn: JaxprEqn) -> Any:
    """Returns the abstract value, with shape and dtype, of an equation's first output."""
    return eqn.outvars[0].aval


def _non_unit_axes(shape: Shape, axes: Sequence[int] | None = None) -> list[int]:
    return [axis for axis in (range(len(shape)) if axes is None else axes) if shape[axis] != 1]


def _cast(x: Node, dtype: Any) -> Node:
    dtype = widened(dtype)
    if x.dtype == dtype:
        return x
    return node("Cast", [x], x.layout, dtype, to=helper.np_dtype_to_tensor_dtype(dtype))


def _op(op: str, *inputs: Any, dtype: Any = None) -> Node:
    """Creates an elementwise operation. A Python number takes the dtype of the last node among the inputs."""
    nodes = [x for x in inputs if isinstance(x, Node)]
    values = [x if isinstance(x, Node | np.ndarray) else np.array(x, nodes[-1].dtype) for x in inputs]
    layout = np.broadcast_shapes(*(x.layout if isinstance(x, Node) else x.shape for x in values))
    return fused(node(op, values, layout, dtype or values[-1].dtype))


def _comparison(op: str) -> Callable[..., Node]:
    return functools.partial(_op, op, dtype=bool)


def _logical(op: str) -> Callable[..., Node]:
    return lambda *x: _op(op if x[0].dtype == bool else f"Bitwise{op}", *x)


def _select(which: Value, *cases: Value) -> Node:
    if which.dtype != bool:
        raise Unsupported("select_n by number")
    if cases[0].dtype == bool:  # ONNX Runtime has no Where of booleans.
        numbers = [_cast(x, np.int32) if isinstance(x, Node) else x.astype(np.int32) for x in cases]
        return _cast(_select(which, *numbers), bool)
    return _op("Where", which, cases[1], cases[0])


_SAME_NAME = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul neg pow"
)
_ENTRYWISE: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(_op, name.title()) for name in _SAME_NAME.split()},
    **{
        name: functools.partial(_op, name.title())
        for name in ("sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh")
    },
    **{name: _logical(name.title()) for name in ("and", "not", "or", "xor")},
    "eq": _comparison("Equal"),
    "ge": _comparison("GreaterOrEqual"),
    "gt": _comparison("Greater"),
    "le": _comparison("LessOrEqual"),
    "lt": _comparison("Less"),
    "ne": lambda x, y: _op("Not", _comparison("Equal")(x, y)),
    "is_finite": lambda x: _comparison("Less")(_op("Abs", x), math.inf),
    "add_any": functools.partial(_op, "Add"),
    "erfc": lambda x: _op("Sub", 1, _op("Erf", x)),
    "exp2": lambda x: _op("Pow", 2, x),
    "expm1": lambda x: _op("Sub", _op("Exp", x), 1),
    "log1p": lambda x: _op("Log", _op("Add", x, 1)),
    "logistic": functools.partial(_op, "Sigmoid"),
    "rsqrt": lambda x: _op("Reciprocal", _op("Sqrt", x)),
    "square": lambda x: _op("Mul", x, x),
    "select_n": _select,
}


def _aligned(x: Operand, shape: Shape) -> Value:
    """Reshapes an operand so that it broadcasts to `shape`.

    A constant gets as few axes as possible, since runtimes fuse only scalars and vectors.
    """
    layout = [x.shape[axis] if x.shape else 1 for axis in _non_unit_axes(shape)]
    if isinstance(x.value, Node):
        return x.laid_out(layout)
    return x.laid_out(layout[min(_non_unit_axes(tuple(layout)), default=len(layout)) :])


@_rule(*_ENTRYWISE)
def _entrywise(eqn: JaxprEqn, *operands: Operand) -> Node:
    return _ENTRYWISE[eqn.primitive.name](*(_aligned(x, _result(eqn).shape) for x in operands))


@_rule("clamp")
def _clamp(eqn: JaxprEqn, *operands: Operand) -> Node:
    low, x, high = (_aligned(x, _result(eqn).shape) for x in operands)
    raised = _op("Max", x, low) if isinstance(x, Node) or isinstance(low, Node) else np.maximum(x, low)
    return _op("Min", raised, high)


@_rule("integer_pow")
def _integer_pow(eqn: JaxprEqn, x: Operand) -> Node:
    value, power = x.along(_non_unit_axes(x.shape)), eqn.params["y"]
    return _op("Mul", value, value) if power == 2 else _op("Pow", value, power)


@_rule("convert_element_type")
def _convert(eqn: JaxprEqn, x: Operand) -> Node:
    return _cast(x.along(_non_unit_axes(x.shape)), _result(eqn).dtype)


@_rule("copy", "device_put", "name", "optimization_barrier", "reduce_precision", "sharding_constraint")
@_rule("squeeze", "stop_gradient")
def _unchanged(eqn: JaxprEqn, *operands: Any) -> list[Node]:
    return [x.value for x in operands]


@_rule("reshape")
def _reshape(eqn: JaxprEqn, x: Any) -> Node:
    order = eqn.params["dimensions"]
    return x.along(_non_unit_axes(x.shape, order)) if order else x.value


@_rule("transpose")
def _transpose(eqn: JaxprEqn, x: Operand) -> Node:
    return x.along(_non_unit_axes(x.shape, eqn.params["permutation"]))


@_rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, x: Operand) -> Node:
    shape = _result(eqn).shape
    sides = dict(zip(eqn.params["broadcast_dimensions"], x.shape, strict=True))
    value = x.laid_out([sides.get(axis, 1) for axis in _non_unit_axes(shape)])
    layout = [n for n in shape if n != 1]
    return value if list(value.layout) == layout else node("Expand", [value, integers([1, *layout])], layout)


def sliced(
    x: Operand, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int] | None = None
) -> Node:
    """Slices `x`, given a start, a stop and optionally a step for every axis."""
    axes = _non_unit_axes(x.shape)
    value = x.along(axes)
    cuts = list(zip(starts, stops, steps or [1] * len(starts), strict=True))
    layout = tuple(len(range(*cuts[axis])) for axis in axes)
    if layout == value.layout:
        return value
    rows = [(*cuts[axis][:2], place + 1, cuts[axis][2]) for place, axis in enumerate(axes)]
    return node("Slice", [value, *integers(rows).T], layout)


@_rule("slice")
def _slice(eqn: JaxprEqn, x: Operand) -> Node:
    return sliced(x, eqn.params["start_indices"], eqn.params["limit_indices"], eqn.params["strides"])


def pieces(x: Operand, axis: int, sizes: Sequence[int]) -> list[Node]:
    """Splits `x` along `axis` into pieces of these sizes."""
    ends = np.cumsum([0, *sizes]).tolist()
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return [
        sliced(x, [0] * axis + [end - size] + [0] * len(after), [*before, end, *after])
        for size, end in zip(sizes, ends[1:], strict=True)
    ]


@_rule("split", "unstack")
def _split(eqn: JaxprEqn, x: Operand) -> list[Node]:
    axis = eqn.params["axis"]
    return pieces(x, axis, eqn.params.get("sizes") or [1] * x.shape[axis])


def _batched(x: Value, like: Node) -> Node:
    """Repeats a constant for each image in the batch of `like`. A node already has a batch axis."""
    if isinstance(x, Node):
        return x
    count = node("Shape", [like], (), np.int64, end=1)
    return node("Expand", [x, node("Concat", [count, integers([1] * x.ndim)], (), axis=0)], x.shape)


def joined(parts: Sequence[Operand], axis: int) -> Node:
    """Concatenates `parts` along `axis`. At least one of them must be a node."""
    axes = sorted({axis, *_non_unit_axes(parts[0].shape)})
    values = [x.along(axes) for x in parts if x.shape[axis]]
    like = next(x.value for x in parts if isinstance(x.value, Node))
    place = axes.index(axis)
    layout = [sum(x.shape[axis] for x in parts) if a == axis else parts[0].shape[a] for a in axes]
    values = [_batched(x, like) for x in values]
    return node("Concat", values, layout, axis=place + 1) if len(values) > 1 else values[0]


@_rule("concatenate")
def _concatenate(eqn: JaxprEqn, *parts: Operand) -> Node:
    return joined(parts, eqn.params["dimension"])


@_rule("stack")
def _stack(eqn: JaxprEqn, *parts: Operand) -> Node:
    axis = eqn.params["axis"]
    return joined([Operand(x.value, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@_rule("pad")
def _pad(eqn: JaxprEqn, x: Operand, fill: Operand) -> Node:
    low, high, between = np.array(eqn.params["padding_config"]).T
    if between.any() or min(*low, *high) < 0 or isinstance(fill.value, Node):
        return _as_gather(eqn, x, fill)
    shape = _result(eqn).shape
    axes = _non_unit_axes(shape)
    pads = integers([0, *low[axes], 0, *high[axes]])
    return node("Pad", [x.along(axes), pads, fill.value], [shape[axis] for axis in axes])


# These primitives only move elements. The listed operands hold the data, and the others are indices.
_DATA_OPERANDS: dict[str, tuple[int, ...]] = {
    "pad": (0, 1),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
}
_DATA_OPERANDS |= dict.fromkeys(("dynamic_slice", "gather", "rev", "tile"), (0,))


@_rule(*_DATA_OPERANDS.keys() - {"pad"})
def _as_gather(eqn: JaxprEqn, *operands: Operand) -> Node:
    """Converts a primitive that only moves elements into one Gather.

    Running the primitive in JAX on the elements' indices shows where each output element comes from.
    """
    name, arguments, parts, count = eqn.primitive.name, [], [], 0
    for place, x in enumerate(operands):
        if place in _DATA_OPERANDS[name]:
            size = math.prod(x.shape)
            arguments.append(count + np.arange(size, dtype=np.int32).reshape(x.shape))
            parts.append(Operand(x.value, (size,)))
            count += size
        elif isinstance(x.value, Node):
            raise Unsupported(f"{name} at places that depend on the image")
        else:
            arguments.append(x.value)
    params = eqn.params | ({"fill_value": -1} if "fill_value" in eqn.params else {})
    places = integers(eqn.primitive.bind(*map(jnp.asarray, arguments), **params)).squeeze()
    if (places < 0).any():
        raise Unsupported(f"{name} out of bounds")
    return node("Gather", [joined(parts, 0), places], places.shape, axis=1)


_REDUCTIONS = {"sum": "Sum", "max": "Max", "min": "Min", "prod": "Prod", "or": "Max", "and": "Min"}


@_rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(eqn: JaxprEqn, x: Operand) -> Node:
    axes = _non_unit_axes(x.shape)
    value = x.along(axes)
    places = [place + 1 for place, axis in enumerate(axes) if axis in eqn.params["axes"]]
    if not places:
        return value
    op = "Reduce" + _REDUCTIONS[eqn.primitive.name.removeprefix("reduce_")]
    layout = [x.shape[axis] for axis in axes if axis not in eqn.params["axes"]]
    numbers = _cast(value, np.int32) if value.dtype == bool else value
    return _cast(node(op, [numbers, integers(places)], layout, keepdims=0), value.dtype)


@_rule("argmax", "argmin")
def _arg(eqn: JaxprEqn, x: Operand) -> Node:
    (axis,) = eqn.params["axes"]
    op = "Arg" + eqn.primitive.name.removeprefix("arg").title()
    value = x.along([*_non_unit_axes(x.shape, [a for a in range(len(x.shape)) if a != axis]), axis])
    found = node(op, [_cast(value, np.float32)], value.layout[:-1], np.int64, axis=-1, keepdims=0)
    return _cast(found, _result(eqn).dtype)


@_rule("cumsum")
def _cumsum(eqn: JaxprEqn, x: Operand) -> Node:
    axis, reverse = integers(eqn.params["axis"] + 1), int(eqn.params["reverse"])
    return node("CumSum", [x.laid_out(x.shape), axis], x.shape, reverse=reverse)


@_rule("dot_general")
def _dot(eqn: JaxprEqn, *operands: Operand) -> Node:
    summed, shared = eqn.params["dimension_numbers"]
    # A side is an operand with its batch axes (`both`), free axes (`own`) and contracted axes (`inner`).
    sides: list[Any] = []
    for x, inner, both in zip(operands, summed, shared, strict=True):
        own = [axis for axis in range(len(x.shape)) if axis not in (*inner, *both)]
        sides.append((x, *(_non_unit_axes(x.shape, axes) for axes in (both, own, inner))))
    swapped = not isinstance(operands[0].value, Node)  # Runtimes want the weights on the right.
    (x, x_both, x_own, x_inner), (y, y_both, y_own, y_inner) = sides[::-1] if swapped else sides
    both, rows, columns = ([z.shape[a] for a in axes] for z, axes in ((x, x_both), (x, x_own), (y, y_own)))
    depth, width = math.prod(x.shape[axis] for axis in x_inner), math.prod(columns)
    left, right = x.along([*x_both, *x_own, *x_inner]), y.along([*y_both, *y_inner, *y_own])
    # With a constant matrix on the right, MatMul itself treats all leading axes as rows.
    leading = [*both, math.prod(rows)] if both or isinstance(right, Node) else rows
    factors = (
        Operand(left, ()).laid_out([*leading, depth]),
        Operand(right, ()).laid_out([*both, depth, width]),
    )
    product = Operand(node("MatMul", factors, [*leading, width]), (*both, *rows, *columns))
    first, second, end = len(both), len(both) + len(rows), len(product.shape)
    order = [*range(first), *range(second, end), *range(first, second)]
    return product.along(order if swapped else range(end))


def _pads(padding: Sequence[Sequence[int]]) -> list[int]:
    """Reorders JAX's (low, high) pairs as ONNX wants them: all the lows, then all the highs."""
    return np.array(padding).T.ravel().tolist()


@_rule("conv_general_dilated")
def _convolve(eqn: JaxprEqn, x: Operand, kernel: Operand) -> Node:
    params, shape = eqn.params, _result(eqn).shape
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


@_rule("reduce_window_max", "reduce_window_sum")
def _pool(eqn: JaxprEqn, x: Operand) -> Node:
    params, shape = eqn.params, _result(eqn).shape
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    space = [a for a in range(len(shape)) if (window[a], strides[a], *padding[a]) != (1, 1, 0, 0)]
    if not space:
        return x.along(_non_unit_axes(x.shape))
    dilated = max(*params["base_dilation"], *params["window_dilation"]) > 1
    if dilated or len(space) > 3 or not all(0 <= pad < window[a] for a in space for pad in padding[a]):
        raise Unsupported("pooling that is dilated, over four axes, or padded by a whole window")
    others = _non_unit_axes(shape, [axis for axis in range(len(shape)) if axis not in space])
    axes, channels = [*others, *space], math.prod(shape[axis] for axis in others)
    value = reshaped(x.along(axes), [channels, *(x.shape[axis] for axis in space)])
    layout, sides = [channels, *(shape[axis] for axis in space)], [window[axis] for axis in space]
    how = {"strides": [strides[axis] for axis in space], "pads": _pads([padding[axis] for axis in space])}
    if eqn.primitive is jax.lax.reduce_window_max_p:
        y = node("MaxPool", [value], layout, kernel_shape=sides, **how)
    else:
        means = node("AveragePool", [value], layout, kernel_shape=sides, count_include_pad=1, **how)
        y = _op("Mul", means, math.prod(sides))
    return transposed(reshaped(y, [shape[axis] for axis in axes]), np.argsort(axes).tolist())
