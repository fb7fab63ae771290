import jax
import numpy as np
import pytest
from PIL import Image

from fsljax.data import crops
from fsljax.data.canvases import Canvases, shape_for_crops, unfolded
from fsljax.data.dataset import ImageSet
from fsljax.data.resize import crop_views
from fsljax.data.survey import survey

crop = jax.jit(crop_views, static_argnums=(3, 4))


def as_set(pictures):
    return survey(ImageSet.build([str(n) for n in range(len(pictures))], ["a"] * len(pictures), pictures))


def on_device(images, shape, boxes, size, interpolation):
    canvases, every = Canvases(images, shape, interpolation), np.arange(len(images))
    return np.asarray(
        crop(unfolded(canvases[every], shape), canvases.extents(every), boxes, size, interpolation)
    )


def with_pillow(images, boxes, size, interpolation):
    return np.stack([crops.cut(images.open(n), own, size, interpolation) for n, own in enumerate(boxes)])


def width_then_height(image, box, size, interpolation):
    x0, y0, x1, y1 = box
    narrow = crops.resized(image, np.array([x0, 0, x1, 1]), (size, image.height), interpolation)
    return np.asarray(crops.resized(narrow, np.array([0, y0, 1, y1]), (size, size), interpolation))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_crops_of_noise_equal_pillows_but_for_rare_roundings(interpolation):
    rng = np.random.default_rng(0)
    sizes = [(60, 45), (7, 80), (21, 21), (1, 1), *rng.integers(2, 61, (12, 2))]
    images = as_set([rng.integers(0, 256, (height, width, 3), np.uint8) for width, height in sizes])
    boxes = crops.random_boxes(rng.random((len(images), 6, crops.DRAWS)), images.sizes[:, None], 0.01)
    boxes[:, 0], boxes[:, 1] = crops.WHOLE_IMAGE, boxes[:, 1][:, [2, 1, 0, 3]]  # The second is mirrored.

    ours = on_device(images, (60, 80), boxes, 21, interpolation)
    expected = [
        [width_then_height(images.open(n), box, 21, interpolation) for box in own]
        for n, own in enumerate(boxes)
    ]
    errors = np.abs(ours.astype(int) - expected)
    assert errors.max() <= 2 and (errors > 0).mean() < 0.005
    if interpolation == "bilinear":  # Neither pass overshoots, so their order changes only the rounding.
        assert np.abs(ours.astype(int) - with_pillow(images, boxes, 21, interpolation)).max() <= 1
    np.testing.assert_array_equal(ours[2, 0], np.asarray(images.open(2)))


def test_a_shrunk_canvas_keeps_the_detail_of_the_smallest_crops():
    rng = np.random.default_rng(0)
    layers = [
        Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((500, 375)) for n in (8, 30, 120)
    ]
    images = as_set([np.mean(layers, 0).astype(np.uint8)])
    draws = rng.random((1, 8, crops.DRAWS))
    draws[..., :10] = 0  # The least area.
    boxes = crops.random_boxes(draws, images.sizes[:, None])

    def error(shape):
        ours = on_device(images, shape, boxes, 84, "bilinear").astype(int)
        return np.abs(ours - with_pillow(images, boxes, 84, "bilinear")).mean()

    assert error(shape_for_crops(images.sizes, 84, 0.08)) < 1.5 < error((120, 120)) / 2


def test_a_canvas_is_no_larger_than_the_images_and_padding_changes_no_pixel():
    assert shape_for_crops(np.array([[500, 375]]), 84, 0.08) == (343, 343)
    assert shape_for_crops(np.array([[84, 400]]), 84, 0.08) == (84, 343)
    assert shape_for_crops(np.array([[84, 84]] * 99 + [[4000, 3000]]), 84, 0.08) == (105, 105)
    images = as_set([np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)])
    boxes = np.float32([[[0.5, 0.25, 1, 1]]])
    tight, padded = (on_device(images, shape, boxes, 8, "bicubic") for shape in [(12, 9), (30, 20)])
    np.testing.assert_array_equal(tight, padded)
