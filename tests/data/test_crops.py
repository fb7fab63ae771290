import math

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from fsljax.data import crops


def textbook_crop(rng, width, height):
    for _ in range(10):
        area, aspect = width * height * rng.uniform(0.08, 1), math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
        w, h = math.sqrt(area * aspect), math.sqrt(area / aspect)
        if w <= width and h <= height:
            x, y = rng.uniform(0, width - w), rng.uniform(0, height - h)
            break
    else:
        w, h = min(width, height * 4 / 3), min(height, width * 4 / 3)
        x, y = (width - w) / 2, (height - h) / 2
    return x / width, y / height, (x + w) / width, (y + h) / height


@pytest.mark.parametrize("size", [(500, 375), (100, 700)])
def test_random_boxes_are_distributed_as_a_plain_loop_gives(size):
    rng = np.random.default_rng(0)
    ours = crops.random_boxes(rng.random((4000, crops.DRAWS)), np.array(size))
    theirs = np.array([textbook_crop(rng, *size) for _ in range(4000)])
    for a, b in zip(ours.T.astype(float).round(4), theirs.T.round(4), strict=True):
        assert stats.ks_2samp(a, b).pvalue > 0.005


def test_a_crop_of_a_region_stays_inside_and_keeps_the_least_area():
    rng = np.random.default_rng(1)
    sizes = np.array([400, 300])
    regions = crops.random_boxes(rng.random((3000, crops.DRAWS)), sizes)
    boxes = crops.random_boxes(rng.random((3000, crops.DRAWS)), sizes, 0.08, regions)
    assert (boxes[:, :2] >= regions[:, :2] - 1e-6).all() and (boxes[:, 2:] <= regions[:, 2:] + 1e-6).all()
    assert 0.08 - 1e-5 < crops.area(boxes).min() < 0.081


def test_enlarging_shifts_at_the_top_left_and_cuts_at_the_bottom_right():
    grown = crops.enlarge(np.array([[0.0, 0.5, 0.5, 1.0]]), 1.2)
    np.testing.assert_allclose(grown, [[0, 0.45, 0.6, 1]])


def test_iou_counts_cells():
    a, b = np.zeros((2, 10, 10), bool)
    a[1:6, 2:8], b[3:10, 0:4] = True, True
    overlap = crops.iou(np.array([0.2, 0.1, 0.8, 0.6]), np.array([0, 0.3, 0.4, 1]))
    assert overlap == pytest.approx((a & b).sum() / (a | b).sum())


def test_the_centre_view_is_a_squash_and_then_a_cut():
    image = Image.fromarray(np.random.default_rng(2).integers(0, 256, (150, 200, 3), np.uint8))
    box = crops.center_boxes(np.array(image.size), 84 / 92, squash=True)
    plain, mirrored = crops.cut(image, [box, box[[2, 1, 0, 3]]], 84)
    expected = np.asarray(image.resize((92, 92), Image.Resampling.BILINEAR))[4:88, 4:88]
    assert np.abs(plain.astype(int) - expected).max() <= 1
    np.testing.assert_array_equal(mirrored, plain[:, ::-1])


def test_the_fixed_boxes_are_as_large_and_as_central_as_random_ones_on_average():
    fixed = crops.spread_boxes(7)
    random = crops.random_boxes(np.random.default_rng(3).random((4000, crops.DRAWS)), np.array([1, 1]))
    assert fixed.min() >= 0 and fixed.max() <= 1 and len(np.unique(crops.area(fixed))) == 7
    np.testing.assert_allclose(fixed.mean(0), random.mean(0), atol=0.03)
