import jax
import numpy as np
import pytest

from fsljax.models import convolution


@pytest.mark.parametrize("shape", [(6, 5, 7, 4), (6, 30, 29, 2)])
def test_the_chunked_gradient_is_xlas(shape):
    rng = np.random.default_rng(0)
    x, kernel, grad = (
        rng.normal(size=s).astype(np.float32) for s in (shape, (3, 3, shape[-1], 5), (*shape[:3], 5))
    )
    ours, theirs = (
        jax.vjp(f, x, kernel)[1](grad) for f in (convolution._convolve_3x3, convolution._convolve)
    )
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3)
