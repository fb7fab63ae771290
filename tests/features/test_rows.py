"""The rows that a learner is given do not depend on how they were stored, or on who else asked."""

import numpy as np
import pytest

from fsljax.data.sources import open_dataset
from fsljax.evaluation import parse_method
from fsljax.features import Features
from fsljax.features.extract import Extractor
from fsljax.learners import Needs
from fsljax.learners.driver import FittedLearner
from fsljax.models import BackboneConfig, build_backbone


@pytest.fixture(scope="module")
def source(tiny_data):
    backbone = build_backbone(BackboneConfig("conv4", widths=(8, 8), image_size=16))
    return Extractor(backbone, open_dataset(str(tiny_data)).splits["test"])


@pytest.mark.parametrize(("text", "readouts"), [("center", 5), ("zooms", 7), ("guided", 5)])
def test_what_one_method_needs_does_not_change_anothers_views(source, text, readouts):
    views = parse_method(text).views
    alone = source.extract(views).rows
    shared = source.extract(views, needs=Needs(readouts=True, pixels=True)).rows
    np.testing.assert_allclose(shared.views, alone.views, atol=1e-5)
    np.testing.assert_array_equal(shared.boxes, alone.boxes)
    assert len(shared.readouts) == readouts and len(shared.pixels) == len(alone)


def test_fewer_crops_of_a_file_are_those_that_would_be_drawn_with_their_boxes(source):
    method = parse_method("crops:2")
    narrowed = source.extract(parse_method("crops:3").views).narrowed(method.asked_views).rows
    drawn = source.extract(method.views).rows
    np.testing.assert_allclose(narrowed.views, drawn.views, atol=1e-5)
    np.testing.assert_array_equal(narrowed.boxes, drawn.boxes)


def test_half_precision_features_are_computed_with_in_float32():
    # Their squared lengths are past float16's largest number.
    vectors, labels = np.float16(300 * np.eye(4)[:, None]), np.arange(4)
    rows = Features.of(vectors, labels, list("abcd")).rows
    np.testing.assert_allclose(
        FittedLearner.fit(parse_method("proto").learner, rows, labels)(rows).scores, np.eye(4), atol=1e-6
    )
