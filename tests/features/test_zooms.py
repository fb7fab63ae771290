import jax
import numpy as np
import pytest
from PIL import Image

from fsljax import Classifier
from fsljax.data.dataset import ImageSet
from fsljax.data.survey import survey
from fsljax.evaluation import parse_method
from fsljax.features.embed import Embedder
from fsljax.learners import Needs
from fsljax.models import BackboneConfig, build_backbone


@pytest.fixture(scope="module")
def backbone():
    config = BackboneConfig("conv4", widths=(8,), image_size=20, crop_fraction=0.875, squash=False)
    return build_backbone(config)


def test_zooms_are_the_mean_of_pillows_turned_crops_of_the_whole_photo(backbone):
    photo = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    images = survey(ImageSet.build(["a"], ["x"], [photo]))
    rows = parse_method("zooms").views(Embedder(backbone), images, None, Needs(readouts=True, pixels=True))
    whole = Image.fromarray(photo).resize((20, 20), Image.Resampling[backbone.config.interpolation.upper()])
    np.testing.assert_array_equal(rows.pixels[0], whole)
    zooms = [whole.crop((m, m, 20 - m, 20 - m)).resize((20, 20), Image.BILINEAR) for m in (0, 2, 4)]
    zooms = [zoom.rotate(angle) for zoom, angle in zip(zooms, (0, 90, -90), strict=True)]
    looks = jax.jit(backbone.readouts)(np.stack(zooms) / 255)
    directions, *means = rows.readouts
    np.testing.assert_allclose(directions[0], (looks[1] - looks[1].mean(0)).ravel(), atol=1e-2)
    shares = [1, 1, 1], [1, 1, 1], [4, 1, 1]
    for found, each, share in zip(means, looks, shares, strict=True):
        # Pillow rounds to 8 bits.
        np.testing.assert_allclose(found[0], np.average(each, 0, share), atol=5e-3)
        assert abs(found[0] - each[0]).max() > 0.015


def test_directions_come_from_the_two_deepest_maps_and_a_blank_picture_has_none():
    backbone = build_backbone(BackboneConfig("conv4", widths=(3, 4, 5), image_size=32))
    photos = [
        np.full((32, 32, 3), 253, np.uint8),
        np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8),
    ]
    images = survey(ImageSet.build(["a", "b"], ["x", "x"], photos))
    rows = parse_method("zooms").views(Embedder(backbone), images, None, Needs(readouts=True))
    for (blank, other), channels in zip(rows.readouts[:2], (4, 5), strict=True):
        assert len(other) == 3 * 2 * channels and other.all() and not blank.any()


def test_adapt_on_zooms_tells_classes_that_differ_only_in_direction():
    backbone = build_backbone(BackboneConfig("conv4", widths=(16, 16), image_size=32))
    rng, labels = np.random.default_rng(0), np.arange(100) % 4
    # Synthetic: a sawtooth that rises to one of the four sides, of any period, in noise.
    teeth = (np.arange(32) / rng.uniform(5, 10, (100, 1)) + rng.random((100, 1))) % 1
    photos = (0.3 + 0.4 * teeth[:, None, :, None] + rng.normal(0, 0.1, (100, 32, 32, 3))).clip(0, 1)
    photos = [np.rot90(photo, turns) for photo, turns in zip(photos, labels, strict=True)]
    classifier = Classifier(backbone, "zooms+adapt").fit(photos[:20], labels[:20])
    assert (classifier.probabilities(photos[20:]).argmax(1) == labels[20:]).mean() > 0.95


def test_tune_tells_classes_by_what_lies_outside_the_centre_view(backbone):
    photos = np.random.default_rng(0).integers(120, 136, (20, 30, 40, 3), np.uint8)
    photos[::2, :, :5], photos[1::2, :, :5] = (255, 0, 0), (0, 0, 255)
    labels = ["red", "blue"] * 10

    def answers(method):
        classifier = Classifier(backbone, method).fit(photos[:6], labels[:6])
        return [answer.label for answer in classifier.predict(photos[6:])]

    assert answers("tune:steps=2:batch=6") == labels[6:] != answers("center+adapt")
