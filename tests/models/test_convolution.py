import jax
import numpy as np
import pytest

from fsljax.models.cpu import convolution
from fsljax.models.layers import convolve
from fsljax.models.maps import xla_convolve


@pytest.mark.parametrize("ours", [convolution._chunked, convolution._winograd])
@pytest.mark.parametrize("shape", [(6, 5, 7, 4), (6, 30, 29, 2), (2, 1, 2, 3)])
def test_values_and_gradients_are_xlas(ours, shape):
    rng = np.random.default_rng(0)
    x, kernel, grad = (
        rng.normal(size=s).astype(np.float32) for s in (shape, (3, 3, shape[-1], 5), (*shape[:3], 5))
    )

    def results(function):
        y, backward = jax.vjp(function, x, kernel)
        return y, *backward(grad)

    for a, b in zip(jax.jit(lambda: results(ours))(), results(xla_convolve), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("height", "width", "size"), [(2, 2, 3), (1, 2, 3), (5, 8, 1)])
def test_a_tiny_map_or_kernel_avoids_xlas_slow_convolution(monkeypatch, height, width, size, stride):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype(np.float32) for s in ((3, height, width, 4), (size, size, 4, 5)))
    ours = jax.jit(lambda *arrays: convolve(*arrays, stride))
    assert "conv_general_dilated" not in str(jax.make_jaxpr(ours)(x, kernel))
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(ours(x, kernel), xla_convolve(x, kernel, stride), atol=1e-5)


def test_only_a_heavy_batch_on_a_lone_cpu_takes_winograd(monkeypatch):
    def plain(batch, size, devices=1):
        monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
        monkeypatch.setattr(jax, "device_count", lambda: devices)
        shapes = (jax.ShapeDtypeStruct(s, np.float32) for s in ((batch, size, size, 160), (3, 3, 160, 160)))
        return "conv_general_dilated" in str(jax.make_jaxpr(lambda *a: convolve(*a))(*shapes))

    assert not plain(16, 42)
    assert plain(2, 8) and plain(1, 200) and plain(16, 42, devices=4)
