"""Converts a JAX function of one image to an ONNX graph for a batch of images.

We cannot use jax2onnx. Its releases after 0.13 need an older Orbax than ours, and 0.13 traces our networks
only for a fixed batch size. A symbolic batch size fails at `len(x)`, and `vmap` fails on `jnp.pad` and
`jax.image.resize`, with either version of JAX that we support.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from fsljax.onnx.graph import Node, Shape, Value, reshaped
from fsljax.onnx.primitives import RULES, Operand, Unsupported, joined, pieces, widened

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat", "remat2"}
_LONGEST_LOOP = 256  # Loops are unrolled.


def convert(function: Callable[[jax.Array], Any], shape: Shape, dtype: Any) -> list[Node]:
    """Traces `function`, and returns the input node of its graph and then the node of each output.

    Whatever does not depend on the input is computed now, and becomes a constant.
    """
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, dtype))
    source = Node("Input", inputs=(), attributes={}, layout=shape, dtype=np.dtype(dtype))
    nodes = [source]
    for result, output in zip(_run(traced, [source]), traced.out_avals, strict=True):
        if not isinstance(result, Node):
            raise Unsupported("nothing of the image")
        nodes.append(reshaped(result, output.shape))
    return nodes


def _run(program: Any, arguments: Sequence[Value]) -> list[Value]:
    """Interprets a jaxpr, closed or not, on nodes and constants, and returns its outputs."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = map(_constant, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return _constant(np.asarray(variable.val, variable.aval.dtype))  # type: ignore[attr-defined]
        return values[variable]

    for eqn in _needed(jaxpr):
        values.update(zip(eqn.outvars, _apply(eqn, [read(x) for x in eqn.invars]), strict=True))
    return [read(x) for x in jaxpr.outvars]


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """Returns the equations that the outputs depend on.

    The others, such as those of a learner's `explain`, are therefore free to use unsupported primitives.
    """
    wanted, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _constant(x: Any) -> Any:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x  # NumPy has no dtype for random keys, and a key is only used to compute other constants.
    return np.asarray(x, widened(x.dtype))


def _apply(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Value]:
    """Converts one equation: inlines a call, folds constants, unrolls a scan or applies a rule."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        return _run(params["call_jaxpr"] if "call_jaxpr" in params else params["jaxpr"], inputs)
    if name == "cond" and not isinstance(inputs[0], Node):
        return _run(params["branches"][int(inputs[0])], inputs[1:])
    if not any(isinstance(x, Node) for x in inputs):
        results = eqn.primitive.bind(*map(_as_traced, inputs, eqn.invars), **params)
        return [_constant(x) for x in (results if eqn.primitive.multiple_results else [results])]
    operands = [Operand(x, variable.aval.shape) for x, variable in zip(inputs, eqn.invars, strict=True)]  # type: ignore[attr-defined]
    if name == "scan":
        return _unrolled(eqn, operands)
    if name not in RULES:
        raise Unsupported(f"JAX's {name}")
    made = RULES[name](eqn, *operands)
    return made if isinstance(made, list) else [made]


def _as_traced(x: Any, variable: Any) -> jax.Array:
    return jnp.asarray(x, variable.aval.dtype)


def _unrolled(eqn: Any, operands: list[Operand]) -> list[Value]:
    """Unrolls a `scan`, whose operands are its constants, then its carry, then the scanned arrays."""
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    if not 0 < length <= _LONGEST_LOOP:
        raise Unsupported(f"a loop of {length} steps")
    # What is scanned over, or stacked, has one more axis outside the loop than in it.
    unscanned = sum(x.shape == inner.shape for x, inner in zip(operands, body.in_avals, strict=True))
    carried = sum(x.aval.shape == inner.shape for x, inner in zip(eqn.outvars, body.out_avals, strict=True))
    fixed = [x.value for x in operands[: unscanned - carried]]
    carry = [x.value for x in operands[unscanned - carried : unscanned]]
    rows = [_rows(x) for x in operands[unscanned:]]
    found = {}
    for step in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        results = _run(body, [*fixed, *carry, *(row[step] for row in rows)])
        carry, found[step] = results[:carried], results[carried:]
    columns = zip(*(found[step] for step in range(length)), strict=True)
    return [
        *carry,
        *(_stacked(x, inner.shape) for x, inner in zip(columns, body.out_avals[carried:], strict=True)),
    ]


def _rows(x: Operand) -> Sequence[Value]:
    if isinstance(x.value, Node):
        return pieces(x, 0, [1] * x.shape[0])
    return [np.asarray(row) for row in x.value]


def _stacked(rows: Sequence[Any], shape: Shape) -> Value:
    if any(isinstance(row, Node) for row in rows):
        return joined([Operand(row, (1, *shape)) for row in rows], 0)
    return np.stack(rows)
