"""A convolution whose gradient stays fast inside a `scan`.

There XLA does not rearrange a convolution's axes for its library, and takes ten times as long for the usual
gradient, whose kernel has its channels swapped.
"""

import functools

import jax

from fsljax.models.maps import Kernel, Map, xla_convolve

IN_LOOP = jax.make_user_context(False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_in_loop(x: Map, kernel: Kernel, stride: int) -> Map:
    return xla_convolve(x, kernel, stride)


def _backward(stride: int, inputs: tuple[Map, Kernel], grad: Map) -> tuple[Map, Kernel]:
    x, kernel = inputs
    before = len(kernel) - 1 - len(kernel) // 2
    spread = [(side - 1) * stride + 1 for side in grad.shape[1:3]]
    padding = [
        (before, side + len(kernel) // 2 - own) for side, own in zip(x.shape[1:3], spread, strict=True)
    ]
    # The barrier keeps XLA from folding the swap back into the convolution.
    swapped = jax.lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    x_grad = jax.lax.conv_general_dilated(
        grad, swapped, (1, 1), padding, (stride, stride), dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    (kernel_grad,) = jax.linear_transpose(lambda kernel: xla_convolve(x, kernel, stride), kernel)(grad)
    return x_grad, kernel_grad


convolve_in_loop.defvjp(lambda x, kernel, stride: (xla_convolve(x, kernel, stride), (x, kernel)), _backward)
