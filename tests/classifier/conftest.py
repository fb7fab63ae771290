import numpy as np
import pytest
from PIL import Image

from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import save_weights

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30), "white": (230, 230, 230)}


def _photo(colour, seed):
    """Coarse noise around a colour, which even a random backbone tells from the others."""
    noise = np.random.default_rng([seed, *COLOURS[colour]]).normal(0, 25, (6, 8, 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8)).resize((64, 48))


def _tiny(path, seed=0):
    save_weights(build_backbone(BackboneConfig("conv4", widths=(16,), image_size=32), seed), path)
    return path


@pytest.fixture(scope="session")
def photo():
    return _photo


@pytest.fixture(scope="session")
def write_backbone():
    return _tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return _tiny(tmp_path_factory.mktemp("weights") / "tiny.safetensors")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """In the working directory: `support` with uneven classes, and `queries` with each colour once."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "queries").mkdir()
    for colour, count in {"blue": 12, "green": 8, "red": 1, "white": 0}.items():
        _photo(colour, 99).save(f"queries/{colour}.png")
        for seed in range(count):
            (tmp_path / "support" / colour).mkdir(parents=True, exist_ok=True)
            _photo(colour, seed).save(f"support/{colour}/{seed}.png")
    return tmp_path
