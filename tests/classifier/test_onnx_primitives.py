"""Each rule of the converter, run by ONNX Runtime on a batch, against JAX on one image at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

SHAPE = 4, 6, 3
RNG = np.random.default_rng(0)
MATRIX, STACK = RNG.normal(size=(3, 5)).astype("f"), RNG.normal(size=(4, 3, 2)).astype("f")
KERNEL, VECTOR = RNG.normal(size=(3, 2, 1, 6)).astype("f"), np.float32([0.5, -1, 2])
UNARY = (
    "abs acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log1p logistic neg sign sin"
)


def convolved(x, **how):
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x[None], KERNEL, (2, 1), ((1, 2), (0, 1)), dimension_numbers=layouts, feature_group_count=3, **how
    )


def normed(x, axis=-1, count=3):
    y = x - x.sum(axis, keepdims=True) / count
    return y * lax.rsqrt(jnp.square(y).sum(axis, keepdims=True) / count + 0.1) * VECTOR + VECTOR[::-1]


def scanned(x):
    def step(carry, rows):
        return jnp.tanh(carry + rows[0] * x[0]), (carry @ rows[1], rows[1])

    last, stacked = lax.scan(step, jnp.zeros(SHAPE[1:]), (x, STACK), reverse=True)
    return last, *stacked


CASES = {
    "unary": lambda x: [getattr(lax, name)(x) for name in [*UNARY.split(), "sinh", "tan", "tanh"]],
    "positive": lambda x: [f(x + 2) for f in (lax.sqrt, lax.rsqrt, lax.log, lax.acosh, lambda y: y**x)],
    "powers": lambda x: (
        x**2,
        x**3,
        (x + 2) ** -1,
        lax.clamp(-0.2, x, 0.3),
        lax.clamp(x, np.zeros(SHAPE, "f"), 0.3),
    ),
    "broadcast": lambda x: (
        x - VECTOR,
        x / (2 + x[:, :1]),
        x * x.sum(),
        jnp.broadcast_to(x[0, :, :1], (2, 6, 5)),
    ),
    "logic": lambda x: (
        jnp.where((x > 0) & ~(x >= 0.5) | (x < -0.5) ^ (x <= 0), x, VECTOR),
        jnp.where(x > 0, x != x[0], VECTOR > 0),
        jnp.where(VECTOR > 0, x[0, 0, 0], 2.0),
        jnp.isfinite(jnp.log(x)),
        (10 * x).astype(int) & 3,
    ),
    "layout": lambda x: (x.transpose(2, 0, 1).reshape(6, 12).T, lax.reshape(x, (72,), (1, 2, 0)), x[None].mT),
    "slices": lambda x: (x[1:, ::2, 2], x[::-1], *jnp.split(x, [1, 4], 1), *jnp.unstack(x, axis=2)),
    "joins": lambda x: (jnp.concatenate([x, STACK.mT], 1), jnp.stack([x, -x], 2), jnp.tile(x, (2, 1, 2))),
    "pads": lambda x: (jnp.pad(x[:1], ((1, 2), (0, 0), (0, 1))), lax.pad(x, 7.0, [(-1, 1, 1)] * 3)),
    "places": lambda x: (
        x[np.array([3, 0, 3]), :, np.array([1, 1, 2])],
        x.at[np.array([2, 0])].set(2 * x[:2]),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (1, 2, 0), (2, 2, 2)), (0, 0, 1)),
    ),
    "reductions": lambda x: (x.sum((0, 2)), x.max(1), x.min(), x.prod(2), (x > 0).any(2), (x > 0).all(2)),
    "orders": lambda x: (x.argmax(1), x.argmin(), x.cumsum(1), lax.cumsum(x, 0, reverse=True)),
    "products": lambda x: (
        x @ MATRIX,
        MATRIX.T @ x.mT,
        x @ STACK,
        STACK.mT @ x.mT,
        x @ x.mT,
        x @ VECTOR,
        jnp.einsum("abc,dbc->da", x, x[:2]),
        jnp.einsum("ace,abc->be", STACK, x),
        jnp.einsum("a,b->ab", x[0, 0], x[1, :, 0]),
    ),
    "windows": lambda x: (
        convolved(x, rhs_dilation=(1, 2)),
        nnx.max_pool(x[None], (3, 2), (2, 1), "SAME"),
        nnx.avg_pool(x[None], (2, 3), (1, 2), "SAME"),
        jax.image.resize(x, (3, 4, 3), "bilinear"),
    ),
    "layers": lambda x: (
        *(f(x) for f in (jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.softmax, jax.nn.softplus, normed)),
        jax.nn.leaky_relu(x, 0.3),
    ),
    "nearly layers": lambda x: (
        jax.nn.softmax(x, 1),
        normed(x[:3, :3], 1),
        normed(x, count=2),
        jnp.maximum(x, 0.1),
    ),
    "control": lambda x: (
        *scanned(x),
        lax.cond(VECTOR[0] > 0, jnp.sin, jnp.cos, x),
        jax.checkpoint(jnp.exp)(x),
    ),
    "random constant": lambda x: x + jax.random.normal(jax.random.key(0), SHAPE),
}


@pytest.fixture(autouse=True)
def extra():
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("case", CASES)
def test_onnx_runtime_computes_what_jax_does(case):
    import onnx
    import onnxruntime

    from fsljax.onnx.convert import convert
    from fsljax.onnx.graph import serialized

    def flat(x):
        return jnp.concatenate([jnp.ravel(y).astype("float32") for y in jax.tree.leaves(CASES[case](x))])

    model = serialized(*convert(flat, SHAPE, "float32"), ("x", "y"), {})
    onnx.checker.check_model(model, full_check=True)
    batch = np.random.default_rng(1).uniform(-0.9, 0.9, (5, *SHAPE)).astype("f")
    (found,) = onnxruntime.InferenceSession(model).run(None, {"x": batch})
    np.testing.assert_allclose(found, list(map(jax.jit(flat), batch)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (jnp.sort, "JAX's sort"),
        (lambda x: x[x[0, 0].argmax()], "places that depend on the image"),
        (lambda x: jnp.take(x, np.array([9]), 0), "out of bounds"),
        (lambda x: convolved(x, lhs_dilation=(2, 2)), "transposed"),
        (lambda x: lax.fori_loop(0, 1000, lambda _, y: jnp.sin(y), x), "1000 steps"),
    ],
)
def test_what_has_no_rule_is_named(function, named):
    from fsljax.onnx.convert import convert
    from fsljax.onnx.primitives import Unsupported

    with pytest.raises(Unsupported, match=named):
        convert(function, SHAPE, "float32")
