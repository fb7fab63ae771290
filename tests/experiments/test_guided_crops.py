import numpy as np
import pytest
from PIL import Image

from experiments import guided_crops
from fsljax.errors import UserError
from fsljax.models import BackboneConfig, build_backbone
from fsljax.weights import save_weights


def test_a_tiny_run_keeps_to_the_budget_and_reuses_its_features(tiny_data, tmp_path):
    backbones = [tmp_path / f"{name}.safetensors" for name in "ab"]
    for seed, file in enumerate(backbones):
        save_weights(build_backbone(BackboneConfig("conv4", widths=(8,), image_size=24), seed), file)
    argv = ["--data", str(tiny_data), "--classes", "1:", "--images", "6", "--output", str(tmp_path / "out")]
    argv += ["--backbones", *(f"{file}@16" for file in backbones)]
    argv += ["--way", "2", "--shots", "1", "--queries", "3", "--episodes", "20"]
    guided_crops.main(argv)

    text = (tmp_path / "out.md").read_text()
    assert "12 images of 2 classes" in text
    assert np.asarray(Image.open(tmp_path / "out.png").convert("L")).std() > 10
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    guided = [line for line in lines if line[:1] == ["guided"]]
    assert len(guided) == 3 and all(5 < float(line[2]) <= 7 for line in guided)
    first, second, mean = (float(line[3].split()[0]) for line in guided)
    assert mean == pytest.approx((first + second) / 2, abs=0.11) and mean > 60

    def stored():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "features").iterdir()}

    before = stored()
    guided_crops.main(argv)
    assert stored() == before and (tmp_path / "out.md").read_text() == text


def test_the_best_rival_is_chosen_at_each_shot():
    rows = {name: guided_crops.Row("", "", 7, np.zeros((2, 2))) for name in guided_crops.RIVALS}
    rows["one larger view"].accuracies[:] = [[90, 10], [30, 30]]
    rows[guided_crops.SOC].accuracies[:] = [[40, 40], [20, 60]]
    assert guided_crops.best_rival(rows).tolist() == [[90, 10], [20, 60]]


def test_a_slice_without_classes_is_refused(tiny_data):
    with pytest.raises(UserError, match="picks none of the 3 classes"):
        guided_crops.main(["--data", str(tiny_data), "--classes", "10:"])
