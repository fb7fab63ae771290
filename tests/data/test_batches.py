import jax
import numpy as np
import pytest

from fsljax.config import TrainConfig
from fsljax.data.batches import Fusion, training_batches
from fsljax.data.dataset import ImageSet
from fsljax.data.sources import open_dataset
from fsljax.data.survey import survey
from fsljax.data.workers import prefetched
from fsljax.models import BackboneConfig
from fsljax.training.objectives import Cosine, Exemplar, ProtoNet

BACKBONE = BackboneConfig(image_size=8)


@pytest.fixture(scope="module")
def images(tiny_data):
    return survey(open_dataset(str(tiny_data)).splits["train"])


def batches(images, objective, batch_size=8, **options):
    return training_batches(images, TrainConfig(objective, batch_size=batch_size), BACKBONE, 3, **options)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_each_epoch_shows_every_image_once_in_a_new_order(images):
    stream = batches(images, Cosine())
    indices = np.concatenate([stream[n].indices for n in range(10)])
    first, second = indices[: 2 * len(images)].reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(len(images))) and (first != second).any()
    np.testing.assert_array_equal(stream[2].labels, images.labels[stream[2].indices])


def test_hosts_see_their_rows_of_the_same_batch(images):
    whole = batches(images, Exemplar())[7]
    halves = [batches(images, Exemplar(), rows=rows)[7] for rows in (slice(0, 4), slice(4, 8))]
    assert_same(whole, jax.tree.map(lambda *parts: np.concatenate(parts), *halves))
    assert (whole.pixels[:, 0] != whole.pixels[:, 1]).any((1, 2, 3)).all()


def test_worker_processes_resume_with_the_same_batches(images):
    stream = batches(images, Exemplar())
    with prefetched(stream[5:9], workers=2) as resumed:
        assert_same(list(resumed), [stream[n] for n in range(5, 9)])


def test_episodic_batches_come_class_by_class(images):
    stream = batches(images, ProtoNet(way=2, shot=1, queries=2), batch_size=12)
    labels = stream[0].labels.reshape(2, 2, 3)
    assert (labels == labels[..., :1]).all() and (labels[:, 0] != labels[:, 1]).all()
    assert (stream[0].indices != stream[1].indices).any()


def test_fusion_sampling_takes_each_box_as_often_as_it_should():
    pixels = np.zeros((1, 40, 40, 3), np.uint8)
    pixels[0, :20, :20, 0] = pixels[0, 20:, 20:, 1] = 255
    images = survey(ImageSet.build(["one"], ["a"], pixels))
    fusion = Fusion(np.array([[[0, 0, 0.4, 0.4], [0.6, 0.6, 1, 1]]]), np.array([[0.5, 0.2]]))
    regions = fusion.regions(np.zeros(4000, int), np.random.default_rng(0).random((4000, 1)))
    shares = [(regions[:, 0] == box).all(1).mean() for box in [*fusion.boxes[0], [0, 0, 1, 1]]]
    np.testing.assert_allclose(shares, [0.5, 0.2, 0.3], atol=0.025)
    crops = batches(images, Cosine(), 1000, fusion=fusion)[0].pixels[:, 0]
    np.testing.assert_allclose((crops[..., :2] == 255).all((1, 2)).mean(0), [0.5, 0.2], atol=0.05)
