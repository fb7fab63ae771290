"""The survey and `data check` find near copies while they read the images."""

import numpy as np
import pytest

from fsljax.config import DataConfig
from fsljax.data import dataset, survey
from fsljax.data.benchmark import Benchmark
from fsljax.data.check import check
from tests.data.test_copies import resaved, scene


@pytest.fixture
def root(tmp_path):
    """Two splits of different JPEGs, which are large enough to be decoded at a reduced size."""
    for number, folder in enumerate(["train/cat", "train/dog", "test/owl", "test/wren"]):
        (tmp_path / folder).mkdir(parents=True)
        for index in range(3):
            scene(3 * number + index, (640, 520)).save(tmp_path / folder / f"{index}.jpg")
    return tmp_path


def add_copy(root, seed, name):
    resaved(scene(seed, (640, 520)), 0.5).save(root / name)


def test_the_check_reports_resized_copies(root):
    assert not check(str(root)).errors
    add_copy(root, 0, "test/owl/leak.jpg")
    add_copy(root, 3, "train/dog/again.jpg")
    add_copy(root, 6, "test/wren/wrong.jpg")
    report = check(str(root))
    assert report.errors == [
        "train and test share 1 image: train/cat/0.jpg ~ test/owl/leak.jpg. Keep each in one split."
    ]
    assert "train repeats 1 image within a class: train/dog/0.jpg ~ train/dog/again.jpg." in report.warnings
    assert any("different classes: test/owl/0.jpg ~ test/wren/wrong.jpg" in each for each in report.warnings)


def test_a_split_that_is_too_large_to_cache_is_decoded_once(root, monkeypatch):
    add_copy(root, 6, "test/owl/again.jpg")
    (root / "test/owl/00.jpg").write_bytes(b"damaged")
    monkeypatch.setattr(survey, "MEMORY", 1)
    monkeypatch.setattr(survey.threads, "THREADS", 1)
    again, decode = [], dataset.decode
    monkeypatch.setattr(dataset, "decode", lambda *args: again.append(args[1]) or decode(*args))
    images = Benchmark(DataConfig(str(root), skip_unreadable=True))["test"]
    assert images.groups.tolist() == [0, 1, 2, 0, 4, 5, 6]
    assert again == ["test/owl/0.jpg"]  # Only this one was read before the cache overflowed.


def test_the_surveys_signatures_are_those_of_a_later_search(root):
    result = survey.read_all(Benchmark(DataConfig(str(root))).dataset.splits["test"], sign=True)
    later = np.zeros_like(result.signatures)
    result.images.fill_signatures(later, np.arange(len(later)))
    np.testing.assert_array_equal(result.signatures, later)
