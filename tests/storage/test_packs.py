import numpy as np
import pytest
from PIL import Image

from fsljax.data.sources import open_dataset, packed


@pytest.mark.parametrize("max_side", [None, 4])
def test_deep_frames_keep_one_scale_over_all_splits(tmp_path, max_side):
    for name, value in {"train/a": 4095, "train/b": 2048, "test/c": 1000, "test/d": 500}.items():
        (folder := tmp_path / "frames" / name).mkdir(parents=True)
        for index in range(2):
            Image.fromarray(np.full((8, 8), value - index, np.uint16)).save(folder / f"{index}.png")
    packed.pack(open_dataset(str(tmp_path / "frames")), tmp_path / "pack", max_side=max_side)
    images = open_dataset(str(tmp_path / "pack")).splits["test"]
    shown = [np.asarray(images.open(index)).mean() for index in (0, 2)]
    np.testing.assert_allclose(shown, np.array([1000, 500]) * 255 / 4095, atol=1.5)
