import jax
import numpy as np
import pytest
from flax import nnx

from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.models.readouts import correlations, evenly_spaced
from fsljax.models.vit import VisionTransformer

PIXELS = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)


def random_backbone(*arguments, **settings):
    graph, state = nnx.split(build_backbone(BackboneConfig(*arguments, **settings), abstract=True))
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: rng.uniform(-0.3 * (x.ndim > 1), 0.4, x.shape), state))


def test_depths_are_evenly_spaced_and_end_at_the_last():
    spaced = [evenly_spaced(range(1, depth + 1)) for depth in (1, 3, 6, 12)]
    assert spaced == [[1], [1, 2, 3], [2, 3, 5, 6], [3, 6, 9, 12]]


@pytest.mark.parametrize("places", [(5, 7), (6,)])
def test_correlations_are_numpys_under_the_window(places):
    x = np.random.default_rng(0).normal(3, 2, (2, *places, 5)).astype(np.float32)
    middle = (np.array(places) - 1) / 2
    window = [np.exp(-(((place - middle) / places) ** 2).sum() / 0.08) for place in np.ndindex(places)]
    for image, found in zip(x, jax.jit(correlations)(x), strict=True):
        c = np.cov(image.reshape(-1, 5).T, aweights=window)
        pairs = [(i, (i + step) % 5) for step in (1, 2) for i in range(5)]
        np.testing.assert_allclose(found, [c[i, j] / (c[i, i] * c[j, j]) ** 0.5 for i, j in pairs], atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 56, 56, 3), (1, 1, 1, 3), (1, 3)])
def test_channels_that_never_vary_are_not_correlated(shape):
    assert jax.jit(correlations)(np.full(shape, 1000.1, np.float32)).tolist() == [[0] * 6]


@pytest.mark.parametrize(
    ("name", "widths", "pooling", "dims"),
    [
        ("conv4", (3, 4, 5), "flatten", [3, 6, 4, 8, 5, 10, 20]),
        ("dinov2", (8, 8, 8), "token", [8, 16, 8, 16, 8]),
        ("vit", (8,), "token", [8]),
        ("siglip", (8, 8), "unit", [8, 16, 8]),
    ],
)
def test_the_last_readout_is_the_feature(name, widths, pooling, dims):
    backbone = random_backbone(name, widths, pooling, image_size=16, patch=8, grid=2)
    readouts, feature = nnx.jit(lambda model: (model.readouts(PIXELS), model(PIXELS)))(backbone)
    assert [x.shape for x in readouts] == [(2, dim) for dim in dims]
    np.testing.assert_allclose(readouts[-1], feature, atol=1e-6)


def test_a_backbone_with_its_own_call_keeps_its_feature():
    class Own(Backbone):
        def stages(self):
            return [lambda x, train: 2 * x, lambda x, train: x + 1]

        def __call__(self, pixels, train=None):
            return self.feature_map(pixels, train).max((1, 2))

    first, *_, last = nnx.jit(lambda model: model.readouts(PIXELS))(
        Own(BackboneConfig(mean=(0,) * 3, std=(1,) * 3))
    )
    np.testing.assert_allclose(first, 2 * PIXELS.mean((1, 2)), rtol=1e-5)
    np.testing.assert_allclose(last, 2 * PIXELS.max((1, 2)) + 1, rtol=1e-5)


@pytest.mark.parametrize("name", ["vit", "siglip"])
def test_the_ways_into_the_last_attention_end_at_the_token(name):
    def run(model):
        patches, token = model.last_attended(PIXELS)
        return (
            model(PIXELS),
            patches,
            token(patches),
            token(patches[::-1]),
            *model.token_and_attention(PIXELS),
        )

    backbone = random_backbone(name, (8,), "token", patch=8, grid=2, heads=2)
    feature, patches, same, other, token, attention = nnx.jit(run)(backbone)
    np.testing.assert_allclose([same, token], [feature, feature], atol=1e-6)
    assert not np.allclose(other, feature)
    assert (patches.shape, attention.shape) == ((2, 2, 2, 8), (2, 4))


def test_a_transformer_with_its_own_call_keeps_its_feature():
    class Own(VisionTransformer):
        def __call__(self, pixels, train=None):
            return self.feature_map(pixels, train).max((1, 2))

    own = Own(BackboneConfig("vit", (8, 8), "token", patch=8, grid=2), rngs=nnx.Rngs(0))
    np.testing.assert_allclose(own.readouts(PIXELS)[-1], own(PIXELS), atol=1e-5)


@pytest.mark.parametrize("pooling", ["mean", "token"])
def test_a_transformer_of_ones_own_keeps_a_further_stage(pooling):
    class Own(VisionTransformer):
        def stages(self):
            return [*super().stages(), lambda x, train: -x]

    config = BackboneConfig("vit", (8, 8), pooling, patch=8, grid=2)
    plain, own = (cls(config, rngs=nnx.Rngs(0)) for cls in (VisionTransformer, Own))
    np.testing.assert_allclose([own(PIXELS), own.readouts(PIXELS)[-1]], [-plain(PIXELS)] * 2, atol=1e-5)
