import numpy as np
import pytest
from PIL import Image

from fsljax import Classifier
from fsljax.classifier.labelling import Labelling
from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import save_weights

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30), "white": (230, 230, 230)}


def _write(path, colour, seed):
    noise = np.random.default_rng([seed, *COLOURS[colour]]).normal(0, 25, (6, 8, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8)).resize((64, 48)).save(path)


@pytest.fixture(scope="session")
def write_photo():
    return _write


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_weights(build_backbone(BackboneConfig("conv4", widths=(16,), image_size=32), 0), path)
    return path


@pytest.fixture(scope="session")
def classifier(tiny):
    return Classifier(tiny)


@pytest.fixture
def pile(tmp_path, monkeypatch):
    """A folder `pile` in the working directory. Photos 0 to 7 are blue, 8 to 15 green and 16 to 23 red."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Otherwise the command's setting would stay.
    for colour in "blue", "green", "red":
        for seed in range(8):
            _write(tmp_path / "pile" / f"{colour}{seed}.png", colour, seed)
    return tmp_path / "pile"


@pytest.fixture
def start(pile, classifier):
    return lambda **options: Labelling("pile", "labels.csv", classifier, **options)
