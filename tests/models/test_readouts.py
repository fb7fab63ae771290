import jax
import numpy as np
import pytest
from flax import nnx

from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.models.backbone import evenly_spaced
from fsljax.models.vit import VisionTransformer

PIXELS = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)


def random_backbone(*arguments, **settings):
    graph, state = nnx.split(build_backbone(BackboneConfig(*arguments, **settings), abstract=True))
    rng = np.random.default_rng(0)
    return nnx.merge(graph, jax.tree.map(lambda x: rng.uniform(-0.3 * (x.ndim > 1), 0.4, x.shape), state))


def test_depths_are_evenly_spaced_and_end_at_the_last():
    spaced = [evenly_spaced(range(1, depth + 1)) for depth in (1, 3, 6, 12)]
    assert spaced == [[1], [1, 2, 3], [2, 3, 5, 6], [3, 6, 9, 12]]


@pytest.mark.parametrize(
    ("name", "widths", "pooling", "dims"),
    [
        ("conv4", (3, 4, 5), "flatten", [3, 4, 20]),
        ("dinov2", (8, 8, 8), "token", [8] * 5),
        ("vit", (8,), "token", [8]),
        ("siglip", (8, 8), "unit", [8] * 3),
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

    first, last = nnx.jit(lambda model: model.readouts(PIXELS))(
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


@pytest.mark.parametrize("pooling", ["mean", "token"])
def test_a_transformer_of_ones_own_keeps_a_further_stage(pooling):
    class Own(VisionTransformer):
        def stages(self):
            return [*super().stages(), lambda x, train: -x]

    config = BackboneConfig("vit", (8, 8), pooling, patch=8, grid=2)
    plain, own = (cls(config, rngs=nnx.Rngs(0)) for cls in (VisionTransformer, Own))
    np.testing.assert_allclose([own(PIXELS), own.readouts(PIXELS)[-1]], [-plain(PIXELS)] * 2, atol=1e-5)
