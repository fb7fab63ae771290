"""Finds computed indices that are out of range, which JAX clamps or ignores without an error.

JAX's own `checkify` cannot do this for a training step: it fails on `take_along_axis`, which every
cross-entropy uses, and on loops under `vmap`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array, Bool

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_SLICES = {"dynamic_slice", "dynamic_update_slice"}


def with_index_faults(function: Callable[..., Any]) -> Callable[..., tuple[Any, dict[str, Bool[Array, ""]]]]:
    """Returns a function that gives the result of `function`, and whether each line indexed out of range.

    The lines are named by their file and number. Loops and conditionals of `jax.lax` are not searched.
    """

    def checked(*arguments: Any) -> tuple[Any, dict[str, Bool[Array, ""]]]:
        faults: dict[str, Bool[Array, ""]] = {}
        for place, fault in _faults(jax.make_jaxpr(function)(*arguments), jax.tree.leaves(arguments)):
            faults[place] = fault | faults.get(place, False)
        return function(*arguments), faults

    return checked


def _faults(
    program: Jaxpr | ClosedJaxpr, arguments: Sequence[Array]
) -> Iterator[tuple[str, Bool[Array, ""]]]:
    """Yields the place of each indexing operation in a program, and whether it goes out of range."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    watched = [equation for equation in jaxpr.eqns if _indexes(equation)]
    # Run the program once more, with the operands of those operations as its outputs.
    exposed = jaxpr.replace(outvars=[operand for equation in watched for operand in equation.invars])
    values = iter(jax.core.eval_jaxpr(exposed, getattr(program, "consts", []), *arguments))
    for equation in watched:
        operands = [jnp.asarray(next(values)) for _ in equation.invars]
        place = source_info_util.summarize(equation.source_info)
        if equation.primitive.name in _CALLS:
            # A jitted function is traced only once, so the places inside it may be another caller's.
            called = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
            yield from ((place, fault) for _, fault in _faults(called, operands))
        else:
            starts, largest = _starts_and_limits(equation, operands)
            yield place, ((starts < 0) | (starts > largest)).any()


def _indexes(equation: JaxprEqn) -> bool:
    """Returns whether an equation reads or writes at computed indices, or calls a function that does."""
    name = equation.primitive.name
    if name in _CALLS:
        return any(_indexes(inner) for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    return name == "gather" or name in _SLICES or name.startswith("scatter")


def _starts_and_limits(equation: JaxprEqn, operands: Sequence[Array]) -> tuple[Array, np.ndarray]:
    """Returns where an operation's windows start along each indexed axis, and the largest valid starts."""
    name, params, shape = equation.primitive.name, equation.params, np.array(operands[0].shape)
    if name == "dynamic_slice":
        return jnp.stack(operands[1:]), shape - params["slice_sizes"]
    if name == "dynamic_update_slice":
        return jnp.stack(operands[2:]), shape - operands[1].shape
    numbers = params["dimension_numbers"]
    if name == "gather":
        return operands[1], (shape - params["slice_sizes"])[list(numbers.start_index_map)]
    # A scatter's window has the size 1 along the axes that its updates lack.
    window = np.ones_like(shape)
    lacking = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    spanned = [axis for axis in range(len(shape)) if axis not in lacking]
    window[spanned] = [operands[2].shape[axis] for axis in numbers.update_window_dims]
    return operands[1], (shape - window)[list(numbers.scatter_dims_to_operand_dims)]
