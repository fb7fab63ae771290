"""Rules for the operations that only reshape, select or join elements."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from fsljax.onnx.graph import Node, Value, integers, node
from fsljax.onnx.primitives.operands import Operand, Unsupported, non_unit_axes, result_of, rule


@rule("copy", "device_put", "name", "optimization_barrier", "reduce_precision", "sharding_constraint")
@rule("squeeze", "stop_gradient")
def _unchanged(eqn: JaxprEqn, *operands: Any) -> list[Node]:
    return [x.value for x in operands]


@rule("reshape")
def _reshape(eqn: JaxprEqn, x: Any) -> Node:
    order = eqn.params["dimensions"]
    return x.along(non_unit_axes(x.shape, order)) if order else x.value


@rule("transpose")
def _transpose(eqn: JaxprEqn, x: Operand) -> Node:
    return x.along(non_unit_axes(x.shape, eqn.params["permutation"]))


@rule("broadcast_in_dim")
def _broadcast(eqn: JaxprEqn, x: Operand) -> Node:
    shape = result_of(eqn).shape
    sides = dict(zip(eqn.params["broadcast_dimensions"], x.shape, strict=True))
    value = x.laid_out([sides.get(axis, 1) for axis in non_unit_axes(shape)])
    layout = [n for n in shape if n != 1]
    return value if list(value.layout) == layout else node("Expand", [value, integers([1, *layout])], layout)


def sliced(
    x: Operand, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int] | None = None
) -> Node:
    """Slices `x`, given a start, a stop and optionally a step for every axis."""
    axes = non_unit_axes(x.shape)
    value = x.along(axes)
    cuts = list(zip(starts, stops, steps or [1] * len(starts), strict=True))
    layout = tuple(len(range(*cuts[axis])) for axis in axes)
    if layout == value.layout:
        return value
    rows = [(*cuts[axis][:2], place + 1, cuts[axis][2]) for place, axis in enumerate(axes)]
    return node("Slice", [value, *integers(rows).T], layout)


@rule("slice")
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


@rule("split", "unstack")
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
    axes = sorted({axis, *non_unit_axes(parts[0].shape)})
    values = [x.along(axes) for x in parts if x.shape[axis]]
    like = next(x.value for x in parts if isinstance(x.value, Node))
    place = axes.index(axis)
    layout = [sum(x.shape[axis] for x in parts) if a == axis else parts[0].shape[a] for a in axes]
    values = [_batched(x, like) for x in values]
    return node("Concat", values, layout, axis=place + 1) if len(values) > 1 else values[0]


@rule("concatenate")
def _concatenate(eqn: JaxprEqn, *parts: Operand) -> Node:
    return joined(parts, eqn.params["dimension"])


@rule("stack")
def _stack(eqn: JaxprEqn, *parts: Operand) -> Node:
    axis = eqn.params["axis"]
    return joined([Operand(x.value, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@rule("pad")
def _pad(eqn: JaxprEqn, x: Operand, fill: Operand) -> Node:
    low, high, between = np.array(eqn.params["padding_config"]).T
    if between.any() or min(*low, *high) < 0 or isinstance(fill.value, Node):
        return _as_gather(eqn, x, fill)
    shape = result_of(eqn).shape
    axes = non_unit_axes(shape)
    pads = integers([0, *low[axes], 0, *high[axes]])
    return node("Pad", [x.along(axes), pads, fill.value], [shape[axis] for axis in axes])


# These primitives only move elements. The listed operands hold the data, and the others are indices.
_DATA_OPERANDS: dict[str, tuple[int, ...]] = {
    "pad": (0, 1),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
}
_DATA_OPERANDS |= dict.fromkeys(("dynamic_slice", "gather", "rev", "tile"), (0,))


@rule(*_DATA_OPERANDS.keys() - {"pad"})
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
