"""Fuses the primitives of a layer, such as softmax, into one ONNX operation, which reads memory once.

The patterns match the exact expressions that JAX and the backbones compute. A layer that is written
differently is still exported, but is not fused.
"""

import math
from typing import Any

import numpy as np

from fsljax.onnx.graph import Node, Value, node

# A pattern is a tuple of an operation and its inputs' patterns, a name that captures a value, or a number.
Pattern = tuple[Any, ...] | str | float

_COMMUTATIVE = {"Add", "Mul", "Max"}


def _keepdims(reduced: Pattern) -> Pattern:
    return "Reshape", reduced, "kept"


def _mean(x: Pattern) -> Pattern:
    return "Div", ("ReduceSum", x, "axes"), "count"


_EXP = "Exp", ("Sub", "x", _keepdims(("Max", ("ReduceMax", "x", "axes"), -math.inf)))
_SOFTMAX = "Div", _EXP, _keepdims(("ReduceSum", _EXP, "axes"))
_CENTRED = "Sub", "x", _keepdims(_mean("x"))
_DEVIATION = "Sqrt", ("Add", _mean(("Mul", _CENTRED, _CENTRED)), "epsilon")
_STANDARD = "Mul", _CENTRED, _keepdims(("Reciprocal", _DEVIATION))
_LAYER_NORM = "Add", ("Mul", _STANDARD, "scale"), "bias"
_GELU = "Mul", ("Mul", "x", 0.5), ("Add", ("Erf", ("Mul", "x", math.sqrt(0.5))), 1.0)
_CUBIC = "Mul", ("Add", "x", ("Mul", ("Pow", "x", 3.0), 0.044715)), math.sqrt(2 / math.pi)
_TANH_GELU = "Mul", "x", ("Mul", ("Add", ("Tanh", _CUBIC), 1.0), 0.5)
_LEAKY_RELU = "Where", ("GreaterOrEqual", "x", 0.0), "x", ("Mul", "x", "slope")


def fused(y: Node) -> Node:
    """Returns one fused operation if `y` is the last operation of a known layer, and otherwise `y`."""
    if y.dtype != np.float32:
        return y
    if found := _match(("Max", "x", 0.0), y):
        return node("Relu", [found["x"]], y.layout)
    if (found := _match(_LEAKY_RELU, y)) and _is_constant(found["slope"], ()):
        return node("LeakyRelu", [found["x"]], y.layout, alpha=float(found["slope"]))
    for approximate, pattern in ("none", _GELU), ("tanh", _TANH_GELU):
        if found := _match(pattern, y):
            return node("Gelu", [found["x"]], y.layout, approximate=approximate)
    if (found := _match(_SOFTMAX, y)) and _reduces_last(found, y):
        return node("Softmax", [found["x"]], y.layout)
    if (found := _match(_LAYER_NORM, y)) and _reduces_last(found, y):
        epsilon, weights = found["epsilon"], [found["scale"], found["bias"]]
        plain = _is_constant(epsilon, ()) and all(_is_constant(x, y.layout[-1:]) for x in weights)
        if plain and _is_number(found["count"], y.layout[-1]):
            return node("LayerNormalization", [found["x"], *weights], y.layout, epsilon=float(epsilon))
    return y


def _reduces_last(found: dict[str, Any], y: Node) -> bool:
    """Returns whether the matched reduction is over the last axis, and keeps that axis with size 1."""
    axes, kept = [len(y.layout)], [0, *y.layout[:-1], 1]
    return found["x"].layout == y.layout and (found["axes"].tolist(), found["kept"].tolist()) == (axes, kept)


def _is_constant(x: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(x, np.ndarray) and x.shape == shape


def _is_number(x: Any, number: float) -> bool:
    return _is_constant(x, ()) and bool(x == np.float32(number))


def _same(x: Value, y: Value) -> bool:
    if isinstance(x, Node) and isinstance(y, Node):  # Each use of a value has its own Reshape node.
        return x is y or (x.op == y.op == "Reshape" and all(map(_same, x.inputs, y.inputs)))
    return isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and np.array_equal(x, y)


def _match(pattern: Pattern, x: Any, found: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """Matches `x` against `pattern`. Returns `found` plus the newly captured values, or None on failure."""
    found = found or {}
    if isinstance(pattern, str):
        return found | {pattern: x} if _same(found.get(pattern, x), x) else None
    if not isinstance(pattern, tuple):
        return found if _is_number(x, pattern) else None
    if not isinstance(x, Node) or x.op != pattern[0]:
        return None
    for inputs in [x.inputs, x.inputs[::-1]] if x.op in _COMMUTATIVE else [x.inputs]:
        tried: dict[str, Any] | None = found
        for part, value in zip(pattern[1:], inputs, strict=True):
            tried = None if tried is None else _match(part, value, tried)
        if tried is not None:
            return tried
    return None
