"""Lets an exported graph average a long picture's tiles before it classifies them, as `whole` does.

The converter traces a function of one image, and the graph adds the batch axis. The primitive defined here is
the only one that mixes the images of a batch. Its results have a batch of one.
"""

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jaxtyping import Array

from fsljax.onnx.graph import Node, integers, node
from fsljax.onnx.primitives import RULES, Operand

_across_batch = Primitive("across_batch")
_across_batch.def_abstract_eval(lambda x, *, summed: x)


def _rule(eqn: JaxprEqn, operand: Operand) -> Node:
    x = operand.laid_out(operand.shape)
    if eqn.params["summed"]:
        return node("ReduceSum", [x, integers([0])], x.layout, keepdims=1)
    return node("Slice", [x, integers([0]), integers([1]), integers([0])], x.layout)


RULES[_across_batch.name] = _rule


def of_first_image(x: Array) -> Array:
    """Returns the value that `x` has for the first image of the batch."""
    return _across_batch.bind(x, summed=False)


def mean_of_other_images(x: Array) -> Array:
    """Returns the mean of `x` over all images of the batch but the first, or zeros if there is no other."""
    one = 0 * x[..., :1] + 1  # This depends on the image, so the graph computes it once for each.
    total, count = (_across_batch.bind(y, summed=True) - of_first_image(y) for y in (x, one))
    return total / jnp.maximum(count, 1)
