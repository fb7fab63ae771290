import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fsljax.models.cpu.looped import convolve_in_loop
from fsljax.models.maps import xla_convolve


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (3, 1), (3, 2), (7, 2)])
def test_the_gradients_are_xlas_and_keep_the_layout_of_its_library(size, stride):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.normal(size=shape).astype(np.float32) / 4 for shape in [(2, 8, 9, 4), (size, size, 4, 5)]
    )

    def gradient(convolve, which):
        return jax.grad(lambda x, kernel: jnp.sin(convolve(x, kernel, stride)).sum(), which)

    for which in 0, 1:
        ours, theirs = (
            jax.jit(gradient(each, which))(x, kernel) for each in (convolve_in_loop, xla_convolve)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-2)
    lowered = jax.jit(gradient(convolve_in_loop, 0)).lower(x, kernel).as_text()
    assert set(re.findall(r"\]x(\[.*?\])->", lowered)) == {"[0, 1, i, o]"}
