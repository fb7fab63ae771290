"""Defines what all rules share: their operands, their registry and their helpers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from onnx import helper

from fsljax.onnx.fusion import fused
from fsljax.onnx.graph import Node, Shape, Value, node, reshaped, transposed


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


def rule(*names: str) -> Callable[[R], R]:
    """Returns a decorator that registers a function as the rule for these primitives."""

    def add(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return add


def result_of(eqn: JaxprEqn) -> Any:
    """Returns the abstract value, with shape and dtype, of an equation's first output."""
    return eqn.outvars[0].aval


def non_unit_axes(shape: Shape, axes: Sequence[int] | None = None) -> list[int]:
    """Returns those of `axes`, or of all axes, whose size is not 1."""
    return [axis for axis in (range(len(shape)) if axes is None else axes) if shape[axis] != 1]


def cast(x: Node, dtype: Any) -> Node:
    """Converts `x` to `dtype`, or to float32 if that is any floating-point type."""
    dtype = widened(dtype)
    if x.dtype == dtype:
        return x
    return node("Cast", [x], x.layout, dtype, to=helper.np_dtype_to_tensor_dtype(dtype))


def elementwise(op: str, *inputs: Any, dtype: Any = None) -> Node:
    """Creates an elementwise operation. A Python number takes the dtype of the last node among the inputs."""
    nodes = [x for x in inputs if isinstance(x, Node)]
    values = [x if isinstance(x, Node | np.ndarray) else np.array(x, nodes[-1].dtype) for x in inputs]
    layout = np.broadcast_shapes(*(x.layout if isinstance(x, Node) else x.shape for x in values))
    return fused(node(op, values, layout, dtype or values[-1].dtype))
