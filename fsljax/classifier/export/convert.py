"""From a JAX function of one image to an ONNX graph for a batch of them.

jax2onnx does not serve. Its releases after 0.13 need an older Orbax than ours. And 0.13 traces our
networks only for a fixed batch: a symbolic one stops at `len(x)`, and under `vmap` it fails on `jnp.pad` and
`jax.image.resize`, with either JAX that we support.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from fsljax.classifier.export.graph import Node, Shape, Value, reshaped
from fsljax.classifier.export.primitives import RULES, Operand, Unsupported, joined, pieces, widened

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat", "remat2"}
_LONGEST_LOOP = 256  # Loops are unrolled.


def convert(function: Callable[[jax.Array], jax.Array], shape: Shape, dtype: Any) -> tuple[Node, Node]:
    """The graph's input and output. Whatever does not depend on the input is computed now."""
    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct(shape, dtype))
    (result,) = _run(traced, [source := Node("Input", (), {}, shape, np.dtype(dtype))])
    if not isinstance(result, Node):
        raise Unsupported("nothing of the image")
    return source, reshaped(result, traced.out_avals[0].shape)


def _run(program: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr, constants = getattr(program, "jaxpr", program), map(_constant, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return _constant(np.asarray(variable.val, variable.aval.dtype))  # type: ignore[attr-defined]
        return values[variable]

    for eqn in _needed(jaxpr):
        values.update(zip(eqn.outvars, _apply(eqn, [read(x) for x in eqn.invars]), strict=True))
    return [read(x) for x in jaxpr.outvars]


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """What no output depends on, such as a learner's `explain`, may use any primitive."""
    wanted, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, eqn.outvars)):
            wanted.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _constant(x: Any) -> Any:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x  # NumPy has no such type, and only other constants come of it.
    return np.asarray(x, widened(x.dtype))


def _apply(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Value]:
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
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    if not 0 < length <= _LONGEST_LOOP:
        raise Unsupported(f"a loop of {length} steps")
    # What is scanned over, or stacked, has one more axis outside the loop than in it.
    whole = sum(x.shape == inner.shape for x, inner in zip(operands, body.in_avals, strict=True))
    carried = sum(x.aval.shape == inner.shape for x, inner in zip(eqn.outvars, body.out_avals, strict=True))
    fixed, carry = (
        [x.value for x in operands[: whole - carried]],
        [x.value for x in operands[whole - carried : whole]],
    )
    rows = [_rows(x) for x in operands[whole:]]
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
    return (
        pieces(x, 0, [1] * x.shape[0]) if isinstance(x.value, Node) else [np.asarray(row) for row in x.value]
    )


def _stacked(rows: Sequence[Any], shape: Shape) -> Value:
    if any(isinstance(row, Node) for row in rows):
        return joined([Operand(row, (1, *shape)) for row in rows], 0)
    return np.stack(rows)
