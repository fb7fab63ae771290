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


def test_zooms_are_the_mean_of_pillows_crops_of_the_whole_photo(backbone):
    photo = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    images = survey(ImageSet.build(["a"], ["x"], [photo]))
    rows = parse_method("zooms").views(Embedder(backbone), images, None, Needs(readouts=True, pixels=True))
    whole = Image.fromarray(photo).resize((20, 20), Image.Resampling[backbone.config.interpolation.upper()])
    np.testing.assert_array_equal(rows.pixels[0], whole)
    zooms = [whole.crop((m, m, 20 - m, 20 - m)).resize((20, 20), Image.BILINEAR) for m in (0, 2, 4)]
    for found, each in zip(rows.readouts, jax.jit(backbone.readouts)(np.stack(zooms) / 255), strict=True):
        np.testing.assert_allclose(found[0], each.mean(0), atol=3e-3)
        assert abs(found[0] - each[0]).max() > 0.02


def test_tune_tells_classes_by_what_lies_outside_the_centre_view(backbone):
    photos = np.random.default_rng(0).integers(120, 136, (20, 30, 40, 3), np.uint8)
    photos[::2, :, :5], photos[1::2, :, :5] = (255, 0, 0), (0, 0, 255)
    labels = ["red", "blue"] * 10

    def answers(method):
        classifier = Classifier(backbone, method).fit(photos[:6], labels[:6])
        return [answer.label for answer in classifier.predict(photos[6:])]

    assert answers("tune:steps=2:batch=6") == labels[6:] != answers("adapt")
