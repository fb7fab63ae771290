"""The newer families and poolings: their gradients, their attention, and their ONNX graphs."""

import jax
import numpy as np
import pytest
from flax import nnx

from fsljax.models import depthwise
from fsljax.models.maps import PLAIN
from tests.models.test_readouts import PIXELS, random_backbone

TRANSFORMER = {"widths": (8,), "patch": 8, "grid": 3, "heads": 2}
VARIANTS = [
    {"name": "dinov2", "pooling": "token_and_mean", "registers": 2, "antialias": True, **TRANSFORMER},
    {"name": "vit", "pooling": "two_tokens", "registers": 1, "layer_scale": True, **TRANSFORMER},
    {"name": "clip", "pooling": "token", "projection": 3, **TRANSFORMER},
    {"name": "convnext", "pooling": "mean_then_norm", "widths": (4, 6), "depths": (1, 1)},
]


def test_the_depthwise_sum_and_its_gradients_are_those_of_xlas_convolution():
    rng = np.random.default_rng(0)
    x, kernel, upstream = (rng.normal(size=s).astype("f") for s in ((2, 5, 2, 3), (3, 3, 1, 3), (2, 5, 2, 3)))

    def results(convolve):
        y, backward = jax.vjp(convolve, x, kernel)
        return y, *backward(upstream)

    ours, xlas = jax.jit(lambda: (results(depthwise.convolve_depthwise), results(depthwise._grouped)))()
    for actual, expected in zip(ours, xlas, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("fields", VARIANTS[:3], ids=lambda fields: fields["name"])
def test_every_way_to_the_feature_agrees_and_attention_skips_the_registers(fields):
    def run(model):
        patches, token = model.last_attended(PIXELS)
        return model(PIXELS), model.readouts(PIXELS)[-1], token(patches), *model.token_and_attention(PIXELS)

    backbone = random_backbone(**fields)
    feature, *others, attention = nnx.jit(run)(backbone)
    np.testing.assert_allclose(others, [feature] * 3, atol=1e-5)
    assert (feature.shape, attention.shape) == ((2, backbone.dim), (2, 4))


@pytest.mark.parametrize("fields", VARIANTS, ids=lambda fields: fields["name"])
def test_onnx_runtime_gives_the_same_feature(fields):
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    from fsljax.onnx.convert import convert
    from fsljax.onnx.graph import serialized

    graph, state = nnx.split(random_backbone(**fields))
    backbone = nnx.merge(graph, jax.tree.map(lambda x: jax.device_put(x.astype("f")), state))
    with PLAIN(True):
        source, result = convert(lambda image: backbone(image[None])[0], PIXELS.shape[1:], "float32")
    session = onnxruntime.InferenceSession(serialized(source, result, ("images", "features"), {}))
    expected = jax.jit(lambda: backbone(PIXELS))()
    np.testing.assert_allclose(session.run(None, {"images": PIXELS})[0], expected, atol=1e-5)
