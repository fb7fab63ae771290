"""The views `focus` and `focus-zooms`, and their kernels against NumPy, SciPy and Pillow."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from scipy import ndimage

import fsljax
from fsljax.data.crops import WHOLE_IMAGE
from fsljax.features.colour import colour_histogram
from fsljax.features.folding import cut_folded
from fsljax.features.readouts import focused_readouts
from fsljax.features.window import centroid, object_window
from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.models.readouts import Readouts
from fsljax.models.zooms import zooms_towards

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
find_window = jax.jit(object_window, static_argnums=1)
histogram = jax.jit(colour_histogram)


def test_the_window_equals_numpy_and_follows_an_object_to_a_corner():
    rng = np.random.default_rng(0)
    maps = rng.normal(1, 0.2, (2, 3, 16, 16, 6)).astype(np.float32)
    maps[:, 1, :4, 12:, :3] *= -1  # The second image has an object at its top right.
    maps[:, 2] = 1  # The third is blank.
    window = find_window(list(maps), 3)

    units = maps / np.linalg.norm(maps, axis=-1, keepdims=True)
    distances = np.square(units - units.mean((2, 3), keepdims=True)).sum(-1) + 1e-6
    distinct = (distances / distances.mean((2, 3), keepdims=True)).mean(0)
    blurred, cover = (
        ndimage.gaussian_filter(x, (0, 1, 1), mode="constant", truncate=8)
        for x in (distinct, 0 * distinct + 1)
    )
    prior = np.exp(-np.square((np.indices((16, 16)) - 7.5) / 16).sum(0) / 2 / 0.175**2) + 0.01
    expected = prior * np.exp(np.minimum(blurred / cover, 2) ** 3)
    np.testing.assert_allclose(window, expected / expected.sum((1, 2), keepdims=True), rtol=1e-3)
    np.testing.assert_allclose(centroid(window), [[0.5, 0.5], [0.17, 0.83], [0.5, 0.5]], atol=0.06)


def test_readouts_under_a_window_equal_numpys():
    rng = np.random.default_rng(0)
    x, window = rng.normal(size=(2, 3, 4, 5)).astype("f"), rng.dirichlet(np.ones(12), 2).astype("f")
    (means,), (correlations,), _ = jax.jit(Readouts.of)([x], x[:, 0, 0], [window.reshape(2, 3, 4)])
    for mean, found, own, weights in zip(means, correlations, x, window, strict=True):
        np.testing.assert_allclose(mean, np.average(own.reshape(12, 5), 0, weights), atol=1e-5)
        covariance = np.cov(own.reshape(12, 5).T, aweights=weights)
        matrix = covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
        expected = [matrix[c, (c + step) % 5] for step in (1, 2) for c in range(5)]
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_histogram_equals_a_loop_and_ignores_exposure():
    rng = np.random.default_rng(0)
    image, window = rng.random((16, 16, 3), np.float32), rng.dirichlet(np.ones(256)).astype("f")
    white, expected = np.mean(image.max(2) ** 16) ** (1 / 16), np.zeros((7, 7, 7))
    for levels, weight in zip(5 * np.minimum(image.reshape(-1, 3) / white, 1), window, strict=True):
        for corner in itertools.product((0, 1), repeat=3):
            shares = np.where(corner, levels % 1, 1 - levels % 1)
            expected[tuple(levels.astype(int) + corner)] += weight * shares.prod()
    images = np.stack([image, image / 3, 0 * image])
    bright, dim, black = histogram(images, np.tile(window.reshape(16, 16), (3, 1, 1)))
    np.testing.assert_allclose([bright**2, dim**2], [expected[:6, :6, :6].ravel()] * 2, atol=1e-5)
    np.testing.assert_allclose(black, np.eye(216)[0], atol=1e-5)


def test_zooms_towards_a_point_equal_pillows_crops():
    images = np.random.default_rng(0).random((2, 50, 50, 3), np.float32)
    found = jax.jit(zooms_towards)(images, np.float32([[0.5, 0.5], [0.05, 0.9]]))
    for zooms, side, turns in zip(found, (40, 31), (1, -1), strict=True):
        margin = (50 - side) / 2
        for zoom, image, (x, y) in zip(zooms, images, [(margin, margin), (50 - side, 0)], strict=True):
            box = x, y, x + side, y + side
            expected = Image.fromarray(image[..., 1]).resize((50, 50), Image.Resampling.BILINEAR, box)
            np.testing.assert_allclose(zoom[..., 1], np.rot90(expected, turns), atol=1e-4)


@pytest.mark.parametrize(("aspect", "count"), [(3, 1), (4, 3), (15, 3), (20, 5)])
def test_a_long_picture_is_folded_like_lines_of_text(aspect, count):
    ramp = np.tile(np.linspace(0, 255, 60 * aspect)[:, None], (60, 1, 3)).astype(np.uint8)
    wide, tall = (
        cut_folded(Image.fromarray(x), WHOLE_IMAGE[None], 30, "bilinear")[0]
        for x in (ramp, ramp.swapaxes(0, 1))
    )
    middles = ((np.arange(count) + 0.5) * 30 / count).astype(int)
    np.testing.assert_allclose(wide[middles, :, 0].ravel(), np.linspace(0, 255, 30 * count), atol=5)
    np.testing.assert_allclose(tall.swapaxes(0, 1), wide.astype(int), atol=1)


def pasted(colour, size, place, seed):
    """Returns a grey, grainy picture with a small square of colour, whose place runs from 0 to 1."""
    picture = Image.fromarray(np.random.default_rng(seed).integers(120, 136, (*size[::-1], 3), np.uint8))
    side = min(size) // 4
    x, y = (np.subtract(size, side) * place).astype(int).tolist()
    picture.paste(COLOURS[colour], (x, y, x + side, y + side))
    return picture


@pytest.mark.parametrize(
    "config",
    [
        BackboneConfig("conv4", widths=(8, 8), image_size=48, squash=False),
        BackboneConfig("siglip", (16, 16), "token", heads=2, patch=4, grid=8, image_size=32, squash=False),
    ],
    ids=lambda config: config.name,
)
def test_the_default_classifies_an_object_at_any_edge(config):
    support = [pasted(colour, (96, 64), (0.5, 0.5), seed) for colour in COLOURS for seed in range(2)]
    classifier = fsljax.Classifier(build_backbone(config)).fit(support, np.repeat(list(COLOURS), 2))
    for size, place in ((96, 64), (0, 0.5)), ((54, 96), (1, 1)), ((96, 72), (1, 0)), ((256, 64), (0, 0.5)):
        found = classifier.predict([pasted(colour, size, place, 9) for colour in COLOURS])
        assert [answer.label for answer in found] == list(COLOURS)


class Grey(Backbone):
    """A user's backbone that is blind to colour, and has no stages."""

    channels = 2

    def __call__(self, pixels, train=None):
        return pixels.mean((1, 2, 3))[:, None] + np.float32([0, 1])


class Flat(Grey):
    """A user's backbone whose stages give a single row of positions."""

    def stages(self):
        return [lambda x, train: x.reshape(len(x), 1, -1, 3)]


@pytest.mark.parametrize(("kind", "count"), [(Grey, 2), (Flat, 4)])
def test_a_backbone_without_a_grid_still_gets_colours(kind, count):
    pixels = np.broadcast_to(np.float32(list(COLOURS.values()))[:, None, None] / 255, (3, 8, 8, 3))
    readouts = nnx.jit(focused_readouts)(kind(BackboneConfig(image_size=8)), pixels)
    assert len(readouts) == count and all(np.isfinite(x).all() for x in readouts)
    np.testing.assert_allclose(readouts[-2] @ readouts[-2].T, np.eye(3), atol=1e-4)


def test_embed_sees_the_edge_with_focus_and_not_by_default():
    backbone = Grey(BackboneConfig(image_size=8, squash=False))
    plain = Image.new("RGB", (96, 64))
    (marked := plain.copy()).paste("white", (0, 0, 8, 64))
    assert np.ptp(fsljax.embed([plain, marked], backbone), axis=0).max() == 0
    focused = fsljax.embed([plain, marked], backbone, views="focus")
    np.testing.assert_allclose(focused[1] - focused[0], 1 / 12, atol=0.01)
