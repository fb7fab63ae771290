"""What release 0.2 stored still opens, on model folders that are now read in another way or refused.

Each case has a folder's settings, and the preprocessing that the release itself read from them.
"""

import dataclasses
import json

import numpy as np
import pytest

from fsljax import Classifier
from fsljax.config import Config
from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.runs import Run, first_backbone
from fsljax.weights import fingerprint, load_weights
from tests.models import reference
from tests.weights.test_hub_layouts import DINOV2, write

BIT = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 56}, "crop_size": 28}
BIT |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
READ = {"image_size": 28, "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4), "interpolation": "bicubic"}
READ |= {"crop_fraction": 0.5, "squash": False, "pooling": "token", "crop_rounding": "none"}
CASES = {
    "not square": ({"size": {"height": 56, "width": 42}}, {"squash": True}),
    "another filter": ({"resample": 1}, {}),
    "a bare size": ({"size": 56}, {"squash": True}),
    "no rescaling": ({"do_rescale": False}, {}),
}
REFUSED = "not square", "another filter"


@pytest.fixture(autouse=True)
def among_release_files():
    """These tests write their own files."""


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    """Gives a DINOv2 folder with a classification head, and its backbone as release 0.2 read it."""
    stored, read = CASES[request.param]
    state = reference.trained(reference.Dinov2, False).state_dict()
    (folder := tmp_path / "model").mkdir()
    backbone = load_weights(write(folder, state, config=DINOV2, preprocessor_config=BIT))
    backbone.config = dataclasses.replace(backbone.config, **READ | read)
    state = {f"dinov2.{name}": x for name, x in state.items()}
    state["classifier.weight"] = reference.torch.ones(3, 32)
    write(folder, state, preprocessor_config=BIT | stored)
    if request.param in REFUSED:
        with pytest.raises(UserError, match="fsljax needs"):
            load_weights(folder)
    else:
        assert load_weights(folder).config.pooling == "token_and_mean"
    return folder, backbone


def test_a_classifier_keeps_the_preprocessing_that_it_was_fitted_with(case, tmp_path):
    folder, backbone = case
    images = np.random.default_rng(0).integers(0, 256, (4, 40, 60, 3), np.uint8)
    classifier = Classifier(backbone, "proto").fit(images[:2], ["a", "b"])
    classifier.save(path := tmp_path / "c.npz")
    header, arrays = storage.read_arrays(path, "classifier")
    earlier = {key: value for key, value in header.items() if key not in ("kind", "format", "crop")}
    storage.write_arrays(earlier_path := tmp_path / "earlier.npz", "classifier", earlier, **arrays)
    expected = classifier.probabilities(images)
    np.testing.assert_allclose(Classifier.load(earlier_path, folder).probabilities(images), expected, 1e-5)
    backbone.config = dataclasses.replace(backbone.config, crop_fraction=0.9)
    np.testing.assert_allclose(Classifier.load(path, backbone).probabilities(images), expected, 1e-5)


@pytest.mark.parametrize("record", [True, False], ids=["format 2", "format 1"])
def test_a_run_starts_from_the_backbone_that_it_began_with(case, tmp_path, record):
    folder, expected = case
    config = Config(init=str(folder), backbone=expected.config)
    stored = json.loads(json.dumps(settings.to_dict(config)))
    del stored["backbone"]["crop_rounding"]
    run = Run(tmp_path / "run")
    origin = {"init": {"source": config.init, "revision": ""}} if record else {}
    storage.write_json(run.folder / "config.json", stored)
    storage.write_json(run.folder / "data.json", {"splits": {}, **origin})
    backbone = first_backbone(run.config(), run)
    assert (backbone.config, fingerprint(backbone)) == (expected.config, fingerprint(expected))
