import itertools

import numpy as np
import pytest
from scipy import ndimage, optimize
from scipy.spatial.distance import cdist
from skimage.color import rgb2lab

from fsljax.core.errors import UserError
from fsljax.data import crops
from fsljax.data.dataset import ImageSet
from fsljax.data.sources import scenes
from fsljax.features.method import parse_method
from fsljax.features.saliency import DETECTORS, mbd, rbd, saliency_boxes, salient_box

each_detector = pytest.mark.parametrize("detector", ["ft", "rbd", "mbd"])


def image_set(*pictures):
    return ImageSet.build([str(i) for i in range(len(pictures))], ["a"] * len(pictures), pictures)


def red_patch(height, width):
    """On noisy green, in the box (0.5, 0.2, 0.8, 0.6)."""
    rgb = np.random.default_rng(0).normal((60, 130, 70), 4, (height, width, 3))
    rgb[height // 5 : height * 3 // 5, width // 2 : width * 4 // 5] = 220, 30, 30
    return rgb.astype(np.uint8)


def test_ft_matches_a_loop():
    rgb = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    lab, taps = rgb2lab(rgb), [1, 4, 6, 4, 1]
    padded, expected = np.pad(lab, [(2, 2), (2, 2), (0, 0)], "edge"), np.zeros((6, 9))
    for y, x in np.ndindex(6, 9):
        blurred = sum(taps[i] * taps[j] * padded[y + i, x + j] for i, j in np.ndindex(5, 5)) / 256
        expected[y, x] = np.linalg.norm(blurred - lab.mean((0, 1)))
    expected = (expected - expected.min()) / np.ptp(expected)
    np.testing.assert_allclose(DETECTORS["ft"].map(rgb), expected, atol=1e-9)


def raster_scans(image, scans):
    high, low, distance = image.copy(), image.copy(), np.zeros(image.shape)
    distance[1:-1, 1:-1] = np.inf
    inner = list(itertools.product(*(range(1, side - 1) for side in image.shape)))
    for scan in range(scans):
        way = (-1) ** scan
        for y, x in inner[::way]:
            for before in (y - way, x), (y, x - way):
                top, bottom = max(high[before], image[y, x]), min(low[before], image[y, x])
                if top - bottom < distance[y, x]:
                    distance[y, x], high[y, x], low[y, x] = top - bottom, top, bottom
    return distance


def exact_barrier(image):
    """Floods from the border within every range of values."""
    distance = np.full(image.shape, np.inf)
    for low, high in itertools.combinations_with_replacement(np.unique(image), 2):
        parts, _ = ndimage.label((low <= image) & (image <= high))
        reached = (parts > 0) & np.isin(parts, [*parts[[0, -1]].ravel(), *parts[:, [0, -1]].ravel()])
        distance[reached] = np.minimum(distance[reached], high - low)
    return distance


@pytest.mark.parametrize("shape", [(3, 3), (3, 11), (11, 3), (8, 13), (13, 8), (2, 5)])
@pytest.mark.parametrize("scans", [1, 2, 3])
def test_diagonals_give_exactly_the_raster_scans(shape, scans):
    image = np.random.default_rng(scans).integers(0, 9, (*shape, 2)).astype(float)
    expected = np.stack([raster_scans(image[..., channel], scans) for channel in range(2)], -1)
    np.testing.assert_array_equal(mbd.barrier_distance(image, scans), expected)


@pytest.mark.parametrize("seed", range(4))
def test_barrier_distance_bounds_the_exact_one_closely(seed):
    image = np.random.default_rng(seed).integers(0, 8, (9, 12)).astype(float)
    excess = (mbd.barrier_distance(image[..., None])[..., 0] - exact_barrier(image))[1:-1, 1:-1]
    assert excess.min() == 0
    assert np.median(excess) == 0  # The scans keep one path a pixel, so on noise they miss some.


def test_border_contrast_matches_scipys_mahalanobis():
    lab = np.random.default_rng(0).normal(0, 20, (10, 20, 3)) @ np.triu(np.ones((3, 3)))
    maps = []
    for strip in lab[:1], lab[9:], lab[:, :2], lab[:, 18:]:
        strip = strip.reshape(-1, 3)
        inverse = np.linalg.inv(np.cov(strip.T, ddof=0) + 50 * np.eye(3))
        distance = cdist(lab.reshape(-1, 3), [strip.mean(0)], "mahalanobis", VI=inverse)
        maps.append((distance - distance.min()) / np.ptp(distance))
    three = np.sort(maps, 0)[:3].sum(0).reshape(10, 20)
    np.testing.assert_allclose(mbd.border_contrast(lab), (three - three.min()) / np.ptp(three), atol=1e-9)


def test_region_graph():
    touching, on_border = rbd.region_graph(np.array([[0, 0, 0, 2], [0, 1, 0, 2], [0, 0, 0, 3]]))
    assert np.argwhere(np.triu(touching, 1)).tolist() == [[0, 1], [0, 2], [0, 3], [2, 3]]
    assert (touching == touching.T).all()
    assert on_border.tolist() == [True, False, True, True]


def test_boundary_connectivity_matches_floyd_warshall_with_edges_of_length_zero():
    colours = np.random.default_rng(0).integers(0, 4, 12) * 3.0
    distances, (i, j) = abs(colours[:, None] - colours), np.indices((12, 12))
    links, on_border = np.isin(abs(i - j), (0, 1, 4)), np.arange(12) < 4
    assert (distances[links & (i != j)] == 0).any()
    paths = np.where(links, distances, np.inf)
    for via, p, q in np.ndindex(12, 12, 12):
        paths[p, q] = min(paths[p, q], paths[p, via] + paths[via, q])
    expected = [row[:4].sum() / row.sum() ** 0.5 for row in np.exp(-(paths**2) / 98)]
    np.testing.assert_allclose(rbd.boundary_connectivity(distances, links, on_border), expected)


def test_the_linear_solve_minimises_rbds_cost():
    rng = np.random.default_rng(0)
    background, foreground, weights = rng.random(6), rng.random(6), rng.random((6, 6))
    weights += weights.T

    def cost(s):
        pairs = sum(weights[p, q] * (s[p] - s[q]) ** 2 for p, q in itertools.combinations(range(6), 2))
        return background @ s**2 + foreground @ (s - 1) ** 2 + pairs

    found = rbd.least_squares_saliency(background, foreground, weights)
    np.testing.assert_allclose(found, optimize.minimize(cost, np.zeros(6)).x, atol=1e-4)


@each_detector
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (1, 90), (90, 1), (3, 128), (5, 7), (32, 32)])
def test_maps_are_in_range_and_flat_images_have_nothing_salient(detector, shape):
    saliency = DETECTORS[detector].map(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    assert saliency.shape == shape
    assert 0 <= saliency.min() <= saliency.max() <= 1
    for colour in 0, 255, (31, 200, 77):
        assert not DETECTORS[detector].map(np.full((*shape, 3), colour, np.uint8)).any()


@each_detector
def test_boxes_find_a_patch_at_any_size_and_are_never_degenerate(detector):
    flat, thin = np.zeros((9, 9, 3), np.uint8), red_patch(1, 2000)
    images = image_set(red_patch(60, 40), red_patch(300, 500), flat, thin)
    boxes = saliency_boxes(images, detector)
    assert boxes.dtype == np.float32
    assert crops.iou(boxes[:2], np.array([0.5, 0.2, 0.8, 0.6])).min() > 0.75
    assert boxes[2].tolist() == [0, 0, 1, 1]
    for each in boxes, saliency_boxes(images, detector, threshold=1):
        assert 0 <= each.min() <= each.max() <= 1
        assert (each[:, 2:] - each[:, :2]).min() > 0.099


def test_the_box_is_of_the_heaviest_region_and_a_speck_is_widened_inside_the_image():
    saliency = np.zeros((20, 40))
    saliency[0, 39], saliency[5:15, 4:12] = 1, 0.5
    np.testing.assert_allclose(salient_box(saliency, 0.4), [0.1, 0.25, 0.3, 0.75])
    np.testing.assert_allclose(salient_box(saliency, 0.6), [0.9, 0, 1, 0.1])


def test_detectors_beat_the_whole_image_on_scenes():
    images = scenes._split("val", 1).take(np.arange(0, 480, 30))
    for detector in DETECTORS:
        overlap = crops.iou(saliency_boxes(images, detector), images.boxes).mean()
        assert overlap > crops.area(images.boxes).mean() + 0.3


@each_detector
def test_the_view_embeds_the_detectors_box(detector):
    images = image_set(red_patch(40, 40))
    view = parse_method(f"{detector}:0.9:size=24+tcpr").views
    np.testing.assert_array_equal(view.boxes(None, images, None)[:, 0], saliency_boxes(images, detector, 0.9))
    assert view.size == 24
    assert parse_method(detector).views.threshold == DETECTORS[detector].threshold


def test_mistakes_are_named():
    with pytest.raises(UserError, match="Did you mean 'mbd'"):
        saliency_boxes(image_set(red_patch(9, 9)), "mbds")
    with pytest.raises(UserError, match=r"ft's threshold must be .* at most 1"):
        saliency_boxes(image_set(red_patch(9, 9)), "ft", 128)
