import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fsljax.features.gradcam import grad_cam
from fsljax.methods import remove_projection
from fsljax.models import BackboneConfig, build_backbone

PIXELS = np.random.default_rng(0).random((2, 16, 24, 3), np.float32)
jitted = nnx.jit(grad_cam, static_argnums=2)


def build(**config):
    """With weights from NumPy, since compiling the initialisers takes seconds."""
    graph, state = nnx.split(nnx.eval_shape(lambda: build_backbone(BackboneConfig(**config))))
    rng = np.random.default_rng(0)

    def draw(x):
        return jnp.asarray(rng.normal(x.ndim == 1, 0.2, x.shape).astype(np.float32))

    return nnx.merge(graph, jax.tree.map(draw, state))


@pytest.fixture(scope="module")
def conv():
    backbone = build(name="conv4", widths=(6, 8))
    return backbone, np.asarray(nnx.jit(lambda model: model.feature_map(PIXELS))(backbone))


def scaled(cam):
    cam = np.maximum(cam, 0)
    assert cam.max((1, 2)).all()
    return cam / cam.max((1, 2), keepdims=True)


@pytest.mark.parametrize("pooling", ["mean", "unit", "flatten"])
def test_a_linear_score_gives_the_class_activation_map(conv, pooling):
    backbone, maps = nnx.clone(conv[0]), conv[1]
    backbone.config = BackboneConfig(name="conv4", pooling=pooling)
    weights = np.random.default_rng(1).normal(0.5, 1, (2, 8, 24 if pooling == "flatten" else 1))
    if pooling == "unit":
        maps = maps / np.linalg.norm(maps, axis=-1, keepdims=True)
    expected = scaled(np.einsum("bhwc,bc->bhw", maps, weights.mean(-1)))
    np.testing.assert_allclose(jitted(backbone, PIXELS, jnp.dot, weights.reshape(2, -1)), expected, atol=1e-5)


def test_a_cosine_after_tcpr_matches_pytorch(conv):
    torch = pytest.importorskip("torch")
    centroid, prototype = np.random.default_rng(2).random((2, 8), np.float32)
    centroid /= np.linalg.norm(centroid)
    maps, c = torch.tensor(conv[1], requires_grad=True), torch.tensor(centroid)
    features = maps.mean((1, 2))
    features = torch.nn.functional.normalize(features - (features @ c)[:, None] * c)
    (features @ torch.tensor(prototype)).sum().backward()
    expected = scaled((maps.grad.mean((1, 2), keepdim=True) * maps).sum(-1).detach().numpy())
    found = jitted(conv[0], PIXELS, lambda feature: remove_projection(feature, centroid) @ prototype)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_score_that_nothing_raises_gives_zeros(conv):
    np.testing.assert_array_equal(jitted(conv[0], PIXELS, jnp.dot, -np.ones((2, 8))), np.zeros((2, 4, 6)))


def test_a_class_token_is_explained_by_the_patches_that_it_last_attends_to():
    backbone = build(name="dinov2", widths=(8, 8), heads=2, patch=8, grid=2, pooling="token")
    weights = np.random.default_rng(3).normal(size=(2, 8)).astype(np.float32)

    @nnx.jit
    def shifted(model, bias):
        """Adding to the last norm's bias, for patches only, moves each channel of the explained map."""
        model = nnx.clone(model)
        norm = model.blocks[1].norm1
        norm.bias = nnx.Param(norm.bias[...] + jnp.concatenate([jnp.zeros((1, 8)), jnp.tile(bias, (6, 1))]))
        x = model.blocks[0](model.embedding(model.standardize(PIXELS), None), None)
        return (model(PIXELS) * weights).sum(1), norm(x)[:, 0, 1:]

    slopes = [shifted(backbone, h)[0] - shifted(backbone, -h)[0] for h in 0.01 * np.eye(8)]
    patches = shifted(backbone, np.zeros(8))[1]
    cam = np.einsum("bpc,cb->bp", patches, slopes).reshape(2, 2, 3)
    signs = np.sign(cam.sum((1, 2)))[:, None]  # So that neither map is empty.
    found = jitted(backbone, PIXELS, jnp.dot, weights * signs)
    np.testing.assert_allclose(found, scaled(cam * signs[..., None]), atol=5e-3)
    assert hasattr(backbone.blocks[1].norm1, "bias")
