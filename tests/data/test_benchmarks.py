"""Benchmarks are made from their makers' downloads, here from small imitations of those."""

import pickle

import numpy as np
import pytest
from PIL import Image

from fsljax.config import DataConfig
from fsljax.core.errors import UserError
from fsljax.data import published
from fsljax.data.benchmark import Benchmark
from fsljax.data.sources import open_dataset
from tests.data.test_labels import make

CIFAR_FS, CUB = (published.benchmarks()[name].splits for name in ("CIFAR-FS", "CUB"))
FINE_NAMES = sorted(name for names in CIFAR_FS.values() for name in names)
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 100, 32, 32, 3), np.uint8)  # By part and class.
ORDER = np.random.default_rng(1).permutation(100)


def classes(dataset):
    return {split: images.classes for split, images in dataset.splits.items()}


def planes(part):
    return np.concatenate([PIXELS[part, ORDER, ..., channel].reshape(100, -1) for channel in range(3)], 1)


def python_version(folder):
    for part, name in enumerate(["train", "test"]):
        content = {"data": planes(part), "fine_labels": ORDER.tolist(), "coarse_labels": [0] * 100}
        (folder / name).write_bytes(pickle.dumps(content, 2))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": FINE_NAMES}, 2))


def binary_version(folder):
    for part, name in enumerate(["train.bin", "test.bin"]):
        np.column_stack([ORDER // 5, ORDER, planes(part)]).astype(np.uint8).tofile(folder / name)
    (folder / "fine_label_names.txt").write_text("\n".join(FINE_NAMES) + "\n")


@pytest.mark.parametrize("version", [python_version, binary_version])
def test_cifar_100_becomes_cifar_fs(tmp_path, version):
    (folder := tmp_path / "cifar-100").mkdir()
    version(folder)
    dataset = open_dataset(str(tmp_path))
    assert classes(dataset) == CIFAR_FS and dataset.benchmark == "CIFAR-FS"
    images = pickle.loads(pickle.dumps(dataset.splits["test"]))
    expected = [image for name in CIFAR_FS["test"] for image in PIXELS[:, FINE_NAMES.index(name)]]
    np.testing.assert_array_equal([images.open(index) for index in range(40)], expected)
    train = next(folder.glob("train*"))
    train.write_bytes(train.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"Download .*again"):
        open_dataset(str(tmp_path))


def test_cub_is_found_beside_its_masks(tmp_path):
    species = [name for names in CUB.values() for name in names]
    masks = [f"segmentations/{species[0]}/1.png"]
    data = make(tmp_path, [f"CUB_200_2011/images/{name}/1.jpg" for name in species] + masks)
    assert classes(open_dataset(data)) == CUB


@pytest.mark.parametrize("name", ["cifar100", "caltech_birds2011"])
def test_through_tfds_a_run_gets_the_published_split(tmp_path, monkeypatch, name):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    Image.new("RGB", (2, 2)).save(image := tmp_path / "image.png")
    is_cifar = name == "cifar100"
    label = tfds.features.ClassLabel(**({"names": FINE_NAMES} if is_cifar else {"num_classes": 200}))
    with tfds.core.registered.skip_registration():

        class Imitation(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")
            code_path = tmp_path / "imitation.py"

            def _info(self):
                features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
                return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

            def _split_generators(self, manager):
                return {split: self._generate_examples() for split in ("train", "test")}

            def _generate_examples(self):
                return ((n, {"image": str(image), "label": n}) for n in range(label.num_classes))

    Imitation.name = name
    builder = Imitation(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    (data := Benchmark(DataConfig(f"tfds:{name}"))).split_by_class(5)
    assert classes(data.dataset) == (CIFAR_FS if is_cifar else CUB)
    if not is_cifar:  # Label 3 is the fourth species, and a run that knew only the numbers keeps them.
        test = data.dataset.splits["test"]
        assert (test.classes[0], test.names[0]) == ("004.Groove_billed_Ani", "train/00000003")
        assert Benchmark(data.config, stored={}).dataset.splits["all"].classes[:2] == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("miniimagenet", "train.csv"),
        ("tieredImageNet", "_labels.pkl"),
        ("cifar-fs", "cifar100"),
        ("CUB", "caltech"),
    ],
)
def test_a_benchmarks_name_says_where_to_get_it(tmp_path, monkeypatch, name, place):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"(?s)does not download.*https://.*{place}"):
        open_dataset(name)
    assert open_dataset(make(tmp_path / name, ["cat/1.jpg", "dog/1.jpg"]) and name).layout == "class folders"


@pytest.mark.parametrize("file", ["mini-imagenet-cache-train.pkl", "train.npz", "train.parquet"])
def test_a_web_page_in_place_of_a_download_is_named(tmp_path, file):
    if file.endswith("parquet"):
        pytest.importorskip("pyarrow")
    with pytest.raises(UserError, match=f"{file} is a web page.*Download it again"):
        open_dataset(make(tmp_path, [], {file: "\n<!DOCTYPE html><html>Download anyway?</html>"}))
