import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image

from fsljax.config import AugmentConfig, RuntimeConfig, TrainConfig
from fsljax.core import resources, sharding
from fsljax.data import crops
from fsljax.data.batches import Fusion, Planner
from fsljax.data.dataset import ImageSet
from fsljax.data.feed import Feed, placements
from fsljax.data.sources import open_dataset
from fsljax.data.survey import survey
from fsljax.models import BackboneConfig
from fsljax.training.objectives import Cosine, DeepEmd, Exemplar, ProtoNet

BACKBONE = BackboneConfig(image_size=8)


@pytest.fixture(scope="module")
def images(tiny_data):
    return survey(open_dataset(str(tiny_data)).splits["train"])


def planner(images, objective, batch_size=8, backbone=BACKBONE, fusion=None, **augment):
    stage = TrainConfig(objective, batch_size=batch_size, augment=AugmentConfig(**augment))
    return Planner(images, stage, backbone, 3, fusion)


def batches(planner, steps, placement="resident", workers=0):
    """What the objective gets at these steps."""
    feed = Feed(planner, planner.canvases(), placement)
    crop = jax.jit(feed.batch)
    with feed.inputs(steps, RuntimeConfig(workers)) as inputs:
        return [jax.device_get(crop(each, n)) for n, each in zip(steps, inputs, strict=True)]


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_each_epoch_shows_every_image_once_in_a_new_order(images):
    plan = planner(images, Cosine()).plans(steps=10)[0]
    first, second = plan.indices.ravel()[: 2 * len(images)].reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(len(images))) and (first != second).any()
    np.testing.assert_array_equal(plan.labels, images.labels[plan.indices])


def test_hosts_see_their_rows_of_the_same_batch(images):
    whole, *halves = (
        planner(images, Exemplar()).plans(2, rows)[7] for rows in (slice(8), slice(0, 4), slice(4, 8))
    )
    assert_same(whole, jax.tree.map(lambda *parts: np.concatenate(parts, 1), *halves))
    assert (whole.boxes[:, :, 0] != whole.boxes[:, :, 1]).any(-1).all()


@pytest.mark.parametrize(("placement", "workers"), [("resident", 0), ("cached", 0), ("streamed", 2)])
def test_every_placement_resumes_with_the_same_batches(images, placement, workers):
    from_the_start = batches(planner(images, Exemplar()), range(35))
    assert_same(batches(planner(images, Exemplar()), range(30, 35), placement, workers), from_the_start[30:])


def test_a_batch_holds_the_planned_boxes_of_the_planned_images(images):
    (batch,), plan = (
        batches(planner(images, Exemplar()), range(3, 4)),
        planner(images, Exemplar()).plans(1)[3],
    )
    expected = [
        crops.cut(images.open(n), boxes, 8) for n, boxes in zip(plan.indices[0], plan.boxes[0], strict=True)
    ]
    np.testing.assert_allclose(batch.pixels, np.int32(expected), atol=1)
    np.testing.assert_array_equal(batch.labels, images.labels[batch.indices])


@pytest.mark.parametrize("squash", [True, False])
def test_training_on_the_centre_view_sees_exactly_what_evaluation_does(images, squash):
    backbone = dataclasses.replace(BACKBONE, crop_fraction=0.7, squash=squash, interpolation="bicubic")
    (batch,) = batches(planner(images, Cosine(), backbone=backbone, crop="center"), range(1))
    boxes = crops.center_boxes(images.sizes, 0.7, squash)
    expected = [crops.cut(images.open(n), boxes[n, None], 8, "bicubic") for n in batch.indices]
    np.testing.assert_array_equal(batch.pixels, expected)


def test_episodic_batches_come_class_by_class(images):
    plan = planner(images, ProtoNet(way=2, shot=1, queries=2), batch_size=12).plans(steps=2)[0]
    labels = plan.labels[0].reshape(2, 2, 3)
    assert (labels == labels[..., :1]).all() and (labels[:, 0] != labels[:, 1]).all()
    assert (plan.indices[0] != plan.indices[1]).any()


def test_a_grids_cells_keep_their_centres_and_vary_in_size():
    ramp = np.asarray(Image.linear_gradient("L").convert("RGB"))  # A pixel's value is its row.
    images = survey(ImageSet(list("abcd"), np.arange(4) // 2, ["x", "y"], [ramp] * 4))
    (batch,) = batches(planner(images, DeepEmd(2, 1, 1, grids=(3,)), 4, BackboneConfig()), range(1))
    middle = batch.pixels[:, 4].astype(float)
    np.testing.assert_allclose(middle.mean((1, 2, 3)), 127.5, atol=1)
    heights = np.ptp(middle, (1, 2, 3))
    assert heights.min() > 83 and len(set(heights)) > 1


def test_fusion_sampling_takes_each_box_as_often_as_it_should():
    pixels = np.zeros((1, 40, 40, 3), np.uint8)
    pixels[0, :20, :20, 0] = pixels[0, 20:, 20:, 1] = 255
    images = survey(ImageSet.build(["one"], ["a"], pixels))
    fusion = Fusion(np.array([[[0, 0, 0.4, 0.4], [0.6, 0.6, 1, 1]]]), np.array([[0.5, 0.2]]))
    regions = fusion.regions(np.zeros(4000, int), np.random.default_rng(0).random((4000, 1)))
    shares = [(regions[:, 0] == box).all(1).mean() for box in [*fusion.boxes[0], [0, 0, 1, 1]]]
    np.testing.assert_allclose(shares, [0.5, 0.2, 0.3], atol=0.025)
    cut = batches(planner(images, Cosine(), 1000, fusion=fusion), range(1))[0].pixels[:, 0]
    np.testing.assert_allclose((cut[..., :2] == 255).all((1, 2)).mean(0), [0.5, 0.2], atol=0.05)


def test_the_canvas_suits_the_smallest_crop_of_the_recipe():
    images = survey(ImageSet.build(["one"], ["a"], [np.zeros((300, 400, 3), np.uint8)]))
    small_box = Fusion(np.array([[[0, 0, 0.2, 0.2]]]), np.array([[0.5]]))
    recipes = {"crop": "pad"}, {"min_area": 0.75}, {"min_area": 0.08}, {"crop": "pad", "fusion": small_box}
    shapes = [planner(images, Cosine(), **recipe).canvases().shape for recipe in recipes]
    assert shapes == [(8, 8), (11, 11), (33, 33), (47, 47)]


def test_a_set_is_resident_only_if_it_fits_and_is_seen_whole(images, monkeypatch):
    canvases = planner(images, Cosine()).canvases()

    def first(host, device=None, visits=1000):
        monkeypatch.setattr(resources, "memory", lambda: host * canvases.nbytes)
        monkeypatch.setattr(sharding, "on_accelerator", lambda: device is not None)
        monkeypatch.setattr(sharding, "device_memory", lambda: device * canvases.nbytes)
        return placements(canvases, visits, "auto")[0]

    assert [first(100), first(3), first(100, visits=10)] == ["resident", "streamed", "streamed"]
    assert [first(3, 3), first(3, 1.5), first(1.5, 3)] == ["resident", "cached", "streamed"]


def test_naming_a_transform_does_not_print_the_images():
    """Grain takes the repr of each transform, which took minutes for a set that is held in memory."""
    images = ImageSet(["one"], np.zeros(1, int), ["a"], [b"pixels" * 1000])
    assert "pixels" not in repr(planner(images, Cosine()))


def test_the_batches_and_their_draws_are_those_of_grains_own_shuffle(images):
    import grain

    ours = planner(images, Cosine())
    shuffled = grain.MapDataset.range(len(images)).seed(3).shuffle().repeat().batch(8)
    theirs = shuffled.random_map(lambda indices, rng: ours._draw(slice(None), indices, rng)).batch(7)
    for n in 0, 5:
        assert_same(ours.plans(steps=7)[n], ours._plan(theirs[n]))


def test_episodes_are_the_same_when_their_images_are_not_resident(images):
    episodic = planner(images, ProtoNet(way=2, shot=1, queries=1), batch_size=4)
    assert_same(batches(episodic, range(1, 3), "cached"), batches(episodic, range(1, 3)))
