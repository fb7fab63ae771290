"""The rule for matrix products."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from fsljax.onnx.graph import Node, node
from fsljax.onnx.primitives.operands import Operand, non_unit_axes, rule


@rule("dot_general")
def _dot(eqn: JaxprEqn, *operands: Operand) -> Node:
    summed, shared = eqn.params["dimension_numbers"]
    # A side is an operand with its batch axes (`both`), free axes (`own`) and contracted axes (`inner`).
    sides: list[Any] = []
    for x, inner, both in zip(operands, summed, shared, strict=True):
        own = [axis for axis in range(len(x.shape)) if axis not in (*inner, *both)]
        sides.append((x, *(non_unit_axes(x.shape, axes) for axes in (both, own, inner))))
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
