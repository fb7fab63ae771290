"""Matrix products in the one form that XLA's CPU backend runs with bfloat16 instructions.

That form has both factors row-major, and a float32 result. With a transposed factor XLA converts both to
float32, which takes three times as long.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.errors import UserError

Matrix = Float[Array, "_ _"]


def product(left: Matrix, right: Matrix) -> Matrix:
    """Returns `left @ right` in float32."""
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def transposed(matrix: Matrix) -> Matrix:
    """Returns a transposed copy. It is made in halves, or XLA would fold it into the product that uses it."""
    if matrix.dtype != jnp.bfloat16:  # A float32 product is as quick with a transposed factor.
        return matrix.T
    return from_bits(jnp.concatenate([half.T for half in jnp.array_split(to_bits(matrix), 2, axis=1)]))


def to_bits(x: Array) -> Array:
    """Relabels bfloat16 as uint16. XLA moves integers as they are, but may widen bfloat16 to move it."""
    return _bits(x) if x.dtype == jnp.bfloat16 else x


@jax.custom_jvp
def _bits(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, jnp.uint16)


@_bits.defjvp
def _refuse_second_derivatives(*_: object) -> NoReturn:
    """Every caller has a gradient of its own. Differentiating that again would silently give zero."""
    raise UserError("On a CPU, bfloat16 layers have no second derivatives. Set --config.precision=float32.")


def from_bits(x: Array) -> Array:
    """Undoes `to_bits`."""
    return jax.lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x


@jax.custom_vjp
def dense(rows: Matrix, weights: Matrix) -> Matrix:
    """Returns `rows @ weights` in their own type, with gradients that are products of the quick form too."""
    return product(rows, weights).astype(rows.dtype)


def _dense_backward(inputs: tuple[Matrix, Matrix], grad: Matrix) -> tuple[Matrix, Matrix]:
    rows, weights = inputs
    return dense(grad, transposed(weights)), dense(transposed(rows), grad)


dense.defvjp(lambda rows, weights: (dense(rows, weights), (rows, weights)), _dense_backward)
