import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsljax.core import sharding
from fsljax.models.convolution import convolve, convolve_and_pool
from fsljax.models.cpu import convolution, first_layer, shifted, winograd
from fsljax.models.maps import xla_convolve


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape).astype(dtype)) for shape in shapes]


def assert_same_values_and_gradients(ours, theirs, x, kernel):
    """`theirs` runs in float32 on the same numbers, so bfloat16 may differ only by rounding its results."""

    def results(function, *inputs):
        outputs, backward = jax.vjp(function, *inputs)
        grads = jax.tree.map(lambda y: normal(y.shape, dtype=x.dtype)[0].astype(y.dtype), outputs)
        return jax.tree.leaves((outputs, backward(grads)))

    with jax.default_matmul_precision("highest"):
        found = jax.jit(lambda *inputs: results(ours, *inputs))(x, kernel)
        expected = jax.jit(lambda *inputs: results(theirs, *inputs))(jnp.float32(x), jnp.float32(kernel))
    tolerance = 1e-5 if x.dtype == np.float32 else 2e-2
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize(
    ("way", "dtype"),
    [(winograd, np.float32), (winograd, jnp.bfloat16), (shifted, np.float32), (shifted, jnp.bfloat16)],
)
@pytest.mark.parametrize("shape", [(6, 5, 7, 4), (6, 40, 39, 2), (2, 1, 2, 3)])
def test_the_ways_to_a_3x3_convolution_give_xlas_values_and_gradients(way, dtype, shape):
    def ours(x, kernel):
        kernel_gradient = way.kernel_gradient if dtype == np.float32 else shifted.kernel_gradient
        return convolution.convolve_3x3(x, kernel, way.convolve, kernel_gradient)

    assert_same_values_and_gradients(ours, xla_convolve, *normal(shape, (3, 3, shape[-1], 5), dtype=dtype))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("height", "width", "size", "stride"),
    [(2, 2, 3, 1), (1, 2, 3, 2), (5, 8, 1, 1), (5, 8, 1, 2), (7, 6, 3, 2), (9, 8, 7, 2), (5, 4, 3, 1)],
)
def test_products_of_patches_give_xlas_values_and_gradients(height, width, size, stride, dtype):
    assert_same_values_and_gradients(
        lambda x, kernel: convolution.convolve(x, kernel, stride, one_device=True),
        lambda x, kernel: xla_convolve(x, kernel, stride),
        *normal((3, height, width, 4), (size, size, 4, 5), dtype=dtype),
    )


@pytest.mark.parametrize(("shape", "dtype"), [((3, 36, 30, 3), np.float32), ((2, 4, 6, 3), jnp.bfloat16)])
def test_the_first_layer_pools_and_takes_moments_of_a_map_that_it_never_stores(shape, dtype):
    def ours(x, kernel):
        pooled, moments = first_layer.convolve_and_pool(x, kernel)
        assert moments.pixels == shape[1] * shape[2]
        return pooled, moments.mean, moments.square

    def plain(x, kernel):
        y = xla_convolve(x, kernel)
        pooled = jax.lax.reduce_window(y, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return pooled, y.mean((1, 2)), (y**2).mean((1, 2))

    assert_same_values_and_gradients(ours, plain, *normal(shape, (3, 3, 3, 5), dtype=dtype))


def lowered(function, platform, *shapes):
    gradient = jax.grad(lambda *inputs: sum(x.sum() for x in jax.tree.leaves(function(*inputs))), (0, 1))
    inputs = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    return jax.jit(gradient).trace(*inputs).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (convolve, [(16, 42, 42, 160), (3, 3, 160, 160)]),
        (convolve, [(16, 8, 8, 16), (1, 1, 16, 16)]),
        (convolve_and_pool, [(16, 84, 84, 3), (3, 3, 3, 64)]),
    ],
)
def test_the_target_platform_chooses_the_algorithm_whatever_runs_the_tracing(monkeypatch, function, shapes):
    monkeypatch.setattr(sharding, "devices", lambda: jax.devices()[:1])
    assert "stablehlo.convolution" not in lowered(function, "cpu", *shapes)
    for platform in "cuda", "tpu":
        program = lowered(function, platform, *shapes)
        assert "stablehlo.convolution" in program
        assert "stablehlo.while" not in program and "stablehlo.dot_general" not in program


def test_a_batch_that_several_cpu_devices_share_meets_no_loop_and_no_conditional():
    """A loop would undo the sharding, and all-reduces inside conditionals can deadlock."""
    for function, inputs in (convolve, 160), (convolve_and_pool, 3):
        program = lowered(function, "cpu", (16, 42, 42, inputs), (3, 3, inputs, 160))
        assert "stablehlo.while" not in program and "stablehlo.case" not in program


def test_a_second_derivative_is_right_in_float32_and_refused_in_bfloat16():
    def curvature(function, x, kernel):
        slope = jax.grad(lambda kernel: jnp.sin(function(x, kernel)).sum().astype(np.float32))
        return jax.jit(jax.grad(lambda kernel: jnp.square(slope(kernel)).sum().astype(np.float32)))(kernel)

    def ours(x, kernel):
        return convolution.convolve_3x3(x, kernel, shifted.convolve, shifted.kernel_gradient)

    shapes = (2, 3, 3, 2), (3, 3, 2, 2)
    expected = curvature(xla_convolve, *normal(*shapes))
    np.testing.assert_allclose(curvature(ours, *normal(*shapes)), expected, rtol=1e-3, atol=1e-2)
    with pytest.raises(ValueError, match="precision=float32"):
        curvature(ours, *normal(*shapes, dtype=jnp.bfloat16))
