import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fsljax.models.layers import BatchNorm, TrainContext, drop_block, dropout
from fsljax.models.pooling import max_pool, overlapping_max_pool

KEY = jax.random.key(0, impl="unsafe_rbg")  # Compiles far faster than the default.


@pytest.mark.parametrize("groups", [1, 3])
def test_batch_norm_trains_as_one_torch_layer_for_each_group(groups):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x, upstream = rng.normal(2, 3, (2, 6, 2, 3, 4)).astype(np.float32)
    scale, bias = rng.normal(size=(2, 4)).astype(np.float32)
    ours = BatchNorm(4)
    ours.scale[...], ours.bias[...] = scale, bias

    @nnx.jit
    def step(layer, x):
        def loss(layer, x):
            y = layer(x, TrainContext(KEY, groups=groups))
            return (y * upstream).sum(), y

        return nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)

    (grads, x_grad), y = step(ours, x)

    inputs, weight, shift = (torch.tensor(v, requires_grad=True) for v in (x, scale, bias))
    means, variances = torch.zeros(groups, 4), torch.ones(groups, 4)
    parts = zip(inputs.permute(0, 3, 1, 2).chunk(groups), means.data, variances.data, strict=True)
    expected = torch.cat(
        [torch.nn.functional.batch_norm(p, m.data, v.data, weight, shift, training=True) for p, m, v in parts]
    ).permute(0, 2, 3, 1)
    expected.backward(torch.tensor(upstream))
    for actual, wanted in [
        (y, expected.detach()),
        (x_grad, inputs.grad),
        (grads.scale[...], weight.grad),
        (grads.bias[...], shift.grad),
        (ours.mean[...], means.mean(0)),
        (ours.var[...], variances.mean(0)),
    ]:
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=2e-5)


def test_max_pool_sends_the_gradient_where_torch_does_despite_ties_and_odd_sides():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 2, (2, 7, 5, 3)).astype(np.float32)
    upstream = rng.normal(size=(2, 3, 2, 3)).astype(np.float32)
    inputs = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.max_pool2d(inputs.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    expected.backward(torch.tensor(upstream))
    np.testing.assert_array_equal(jax.jit(max_pool)(x), expected.detach())
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: (max_pool(x) * upstream).sum()))(x), inputs.grad)


def test_drop_block_zeroes_whole_squares_at_a_ramped_rate_and_keeps_the_mean():
    ones = jnp.ones((64, 10, 10, 32))
    drop = jax.jit(lambda step: drop_block(ones, 0.1, 3, TrainContext(KEY, step)))
    start, half, full, later = (np.asarray(drop(step)) for step in (0, 20_000, 40_000, 90_000))
    assert (start == 1).all()
    assert (half == 0).mean() == pytest.approx(0.05, abs=0.008)
    assert (full == 0).mean() == pytest.approx(0.1, abs=0.012)
    np.testing.assert_array_equal(later, full)
    assert full.mean() == pytest.approx(1, abs=1e-4)
    covered = np.zeros(full.shape, bool)
    for row, column in np.ndindex(8, 8):
        square = np.s_[:, row : row + 3, column : column + 3]
        covered[square] |= (full[square] == 0).all((1, 2), keepdims=True)
    np.testing.assert_array_equal(covered, full == 0)
    assert (covered[..., 0] != covered[..., 1]).any()
    np.testing.assert_array_equal(drop_block(ones, 0.1, 3, None), ones)


def test_drop_block_on_a_map_smaller_than_its_square_drops_whole_channels():
    y = np.asarray(jax.jit(lambda: drop_block(jnp.ones((64, 2, 2, 32)), 0.2, 5, TrainContext(KEY, 40_000)))())
    np.testing.assert_array_equal(y.min((1, 2)), y.max((1, 2)))
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.03)


def test_dropout_rescales_and_draws_afresh_each_time():
    @jax.jit
    def twice():
        train = TrainContext(KEY)
        return [dropout(jnp.ones((8, 8, 8, 16)), 0.25, train) for _ in range(2)]

    first, second = map(np.asarray, twice())
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize(("height", "width"), [(6, 7), (5, 2), (1, 1)])
def test_the_overlapping_max_pool_sends_the_gradient_where_torch_does(height, width):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 0, (2, height, width, 3)).astype(np.float32)  # Many ties, and all below the padding.
    inputs = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.max_pool2d(inputs.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)
    upstream = rng.integers(1, 9, expected.shape).astype(np.float32)
    expected.backward(torch.tensor(upstream))
    pooled, backward = jax.vjp(jax.jit(overlapping_max_pool), x)
    np.testing.assert_array_equal(pooled, expected.detach())
    np.testing.assert_array_equal(backward(upstream)[0], inputs.grad)
