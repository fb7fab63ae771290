"""The same images in each stored form give the same labels and pixels."""

import csv
import io
import json
import pickle
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fsljax.core.errors import UserError
from fsljax.data.sources import open_dataset
from fsljax.data.sources.packed import pack

CLASSES = [f"n{number:08d}" for number in range(1, 7)]
SPLITS = {"train": [0, 1], "val": [2, 3], "test": [4, 5]}
CHEN = {"train": "base", "val": "val", "test": "novel"}
IDS = (10, 200, 9)  # In the order of their names, which is not that of their values.
PIXELS = np.random.default_rng(0).integers(0, 256, (len(CLASSES), len(IDS), 6, 8, 3), np.uint8)


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def members(split):
    return [(c, i) for c in SPLITS[split] for i in range(len(IDS))]


def file_name(c, i):
    return f"{CLASSES[c]}_{IDS[i]}.JPEG"


def tree(folder, split):
    for c, i in members(split):
        write(folder / CLASSES[c] / file_name(c, i), png(PIXELS[c, i]))


def stacked(split):
    return np.concatenate(PIXELS[SPLITS[split]])


def split_folders(root, split):
    tree(root / split, split)


def ravi_csv(root, split):
    rows = [f"{CLASSES[c]}{i + 1:08d}.jpg,{CLASSES[c]}" for c, i in members(split)]
    for row, (c, i) in zip(rows, members(split), strict=True):
        write(root / "images" / row.split(",")[0], png(PIXELS[c, i]))
    write(root / "split" / f"{split}.csv", "\n".join(["filename,label", *rows]))


def ravi_csv_over_imagenet(root, split):
    tree(root / "ILSVRC" / "train", split)
    for c in SPLITS[split]:  # Ranked first, and not listed.
        write(root / "ILSVRC" / "train" / CLASSES[c] / f"{CLASSES[c]}_2.JPEG", b"")
        write(root / "ILSVRC" / "train" / CLASSES[c] / f"{CLASSES[c]}_1000.JPEG", b"")
    rows = [f"{CLASSES[c]}{sorted(IDS).index(IDS[i]) + 2:08d}.jpg,{CLASSES[c]}" for c, i in members(split)]
    write(root / f"{split}.csv", "\n".join(["filename,label", *rows]))


def easyfsl_csv(root, split):
    tree(root / "images", split)
    rows = [f"{CLASSES[c]},{file_name(c, i)}" for c, i in members(split)]
    write(root / f"{split}.csv", "\n".join(["class_name,image_name", *rows]))


def easyfsl_json(root, split):
    tree(root / "images", split)
    names = [CLASSES[c] for c in SPLITS[split]]
    content = {"class_names": names, "class_roots": [f"./data/mini/images/{name}" for name in names]}
    write(root / f"{split}.json", json.dumps(content))


def json_list(root, split, folder, label_names):
    paths = [f"{folder}/{CLASSES[c]}/{file_name(c, i)}" for c, i in members(split)]
    labels = [c for c, _ in members(split)]
    content = {"label_names": label_names, "image_names": paths, "image_labels": labels}
    write(root / f"{CHEN[split]}.json", json.dumps(content))


def json_from_another_machine(root, split):
    tree(root / "images", split)
    json_list(root, split, "/home/someone/mini", [CLASSES[c] for c in SPLITS[split]])


def json_pointing_elsewhere(root, split):
    tree(root.parent / "elsewhere", split)
    json_list(root, split, root.parent / "elsewhere", CLASSES)


def imagenet_class_lists(root, split):
    tree(root / "train", split)
    for c in SPLITS[split]:
        write(root / "val" / CLASSES[c] / "ILSVRC2012_val_1.JPEG", b"")
    write(root / f"{split}.csv", "".join(f"{CLASSES[c]},n09999999\n" for c in SPLITS[split]))


def bertinetto_lists(root, split):
    tree(root / "cifar100/data", split)
    write(root / f"cifar100/splits/bertinetto/{split}.txt", "\n".join(CLASSES[c] for c in SPLITS[split]))


def category_pickles(root, split):
    content = {"data": stacked(split), "labels": [c for c, _ in members(split)]}
    content["catname2label"] = {CLASSES[c]: c for c in SPLITS[split]}
    stem = "train_phase_train" if split == "train" else split
    write(root / f"miniImageNet_category_split_{stem}.pickle", pickle.dumps(content, 2))
    write(root / "miniImageNet_category_split_train_phase_val.pickle", b"base classes")


def cache_pickles(root, split):
    indices = {CLASSES[c]: [n, n + 2, n + 4] for n, c in enumerate(SPLITS[split])}
    content = {"image_data": np.concatenate(PIXELS[SPLITS[split]].swapaxes(0, 1)), "class_dict": indices}
    write(root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl", pickle.dumps(content))


def cifar_pickles(root, split):
    content = {b"data": stacked(split), b"labels": np.repeat([9, 10], 3)}
    write(root / f"CIFAR_FS_{split}.pickle", pickle.dumps(content))


def tiered_npz(root, split):
    write(root / f"{split}_labels.pkl", pickle.dumps({"labels": [0, 0, 0, 1, 1, 1]}))
    np.savez(root / f"{split}_images.npz", images=stacked(split))


def tiered_pngs(root, split):
    labels = {"label_specific": np.repeat([0, 1], 3), "label_specific_str": [f"{split} crane"] * 2}
    write(root / f"{split}_labels.pkl", pickle.dumps(labels))
    pngs = [np.frombuffer(png(image[..., ::-1]), np.uint8)[:, None] for image in stacked(split)]
    write(root / f"{split}_images_png.pkl", pickle.dumps(pngs))


def channels_first_npz(root, split):
    labels = [CLASSES[c] for c, _ in members(split)]
    np.savez(root / f"{split}.npz", images=np.moveaxis(stacked(split), -1, 1), labels=labels)


UNNAMED = [cifar_pickles, tiered_npz, tiered_pngs]
FORMS = [
    *(split_folders, ravi_csv, ravi_csv_over_imagenet, easyfsl_csv, easyfsl_json, json_from_another_machine),
    *(json_pointing_elsewhere, imagenet_class_lists, bertinetto_lists, category_pickles, cache_pickles),
    *(channels_first_npz, *UNNAMED),
]


def stored(tmp_path, form):
    root = tmp_path / "set"
    root.mkdir()
    for split in SPLITS:
        form(root, split)
    return root


def assert_same(dataset, named=True):
    assert list(dataset.splits) == list(SPLITS)
    for split, images in dataset.splits.items():
        images = pickle.loads(pickle.dumps(images))  # As Grain's workers get it.
        assert images.labels.tolist() == [0, 0, 0, 1, 1, 1]
        np.testing.assert_array_equal([images.open(index) for index in range(6)], stacked(split))
        assert not named or images.classes == [CLASSES[c] for c in SPLITS[split]]
    assert len({name for images in dataset.splits.values() for name in images.classes}) == 6
    assert len({name for images in dataset.splits.values() for name in images.names}) == 18


@pytest.mark.parametrize("form", FORMS)
def test_each_form_and_its_pack(tmp_path, form):
    dataset = open_dataset(str(stored(tmp_path, form)))
    assert_same(dataset, form not in UNNAMED)
    pack(dataset, tmp_path / "packed")
    assert_same(open_dataset(str(tmp_path / "packed")), form not in UNNAMED)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";") + "\n;\n\n",
        lambda text: text.replace(",", " \t"),
        lambda text: "miniImageNet, test\n\n" + text.replace("filename,label", '"File Name","LABEL"'),
        lambda text: text.partition("\n")[2],
        lambda text: text.partition("\n")[2].replace(",", " "),
        lambda text: f"{text}\n{text}",
    ],
)
def test_lists_as_people_save_them(tmp_path, change):
    path = stored(tmp_path, ravi_csv) / "split/test.csv"
    write(path, change(path.read_text()))
    assert_same(open_dataset(str(tmp_path / "set")))


@pytest.mark.parametrize(
    ("form", "file", "content", "message"),
    [
        (easyfsl_csv, "test.csv", "filename,label\n\ngone.jpg,cat", r"test.csv, line 3: .*gone.jpg"),
        (
            easyfsl_csv,
            "test.csv",
            f"filename,label\n{file_name(4, 0)},\na.jpg,a",
            "line 2: .*class is missing",
        ),
        (easyfsl_csv, "test.csv", f"{file_name(4, 0)},a\n{file_name(4, 0)},b", "both a and b"),
        (easyfsl_csv, "test.csv", "what,ever\n1,2", "test.csv lists neither"),
        (easyfsl_csv, "test.csv", "filename,label".encode("utf-16"), "UTF-8"),
        (imagenet_class_lists, "val.csv", f"{CLASSES[2]}\nn07", "line 2: .*folder.*n07"),
        (easyfsl_json, "val.json", '{\n"class_roots": [,]}', "line 2: not valid JSON"),
        (easyfsl_json, "val.json", '{"class_roots": ["a"], "class_names": []}', "same length"),
        (easyfsl_json, "val.json", '{"image_names": ["a", "b"], "image_labels": [1, NaN]}', "entry 2: 'nan'"),
        (cifar_pickles, "CIFAR_FS_val.pickle", pickle.dumps({"x": 1}), "needs an entry labels"),
        (cifar_pickles, "CIFAR_FS_val.pickle", pickle.dumps({"data": PIXELS[0], "labels": [1]}), "3 images"),
        (
            cifar_pickles,
            "CIFAR_FS_val.pickle",
            pickle.dumps({"data": PIXELS[0, 0, 0], "labels": [1]}),
            "height",
        ),
        (tiered_npz, "val_images.npz", b"half a download", "val_images.npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(tmp_path, form, file, content, message):
    write(stored(tmp_path, form) / file, content)
    with pytest.raises(UserError, match=message):
        open_dataset(str(tmp_path / "set")).splits["val"].open(0)


def test_a_namesake_in_another_class_is_no_substitute(tmp_path):
    write(tmp_path / "images/cat/1.jpg", b"")
    write(tmp_path / "test.csv", "filename,label\n1.jpg,cat\n1.jpg,dog")
    with pytest.raises(UserError, match="line 3: found no image"):
        open_dataset(str(tmp_path))


def test_stray_spaces_in_names_change_nothing(tmp_path):
    write(tmp_path / "images/red fox/1.jpg", b"")
    content = {"label_names": [" red\xa0fox "], "image_names": [" red\xa0fox/1.jpg"], "image_labels": [0]}
    write(tmp_path / "novel.json", json.dumps(content))
    assert open_dataset(str(tmp_path)).splits["test"].classes == ["red fox"]


def test_a_stray_note_does_not_hide_class_folders(tmp_path):
    write(stored(tmp_path, split_folders) / "test.txt", "Remember to run the test.")
    assert_same(open_dataset(str(tmp_path / "set")))


def test_raw_cub_gets_chens_split(tmp_path, real_data):
    lists = {
        split: (real_data("splits") / f"cub_chen2019/{split}.txt").read_text().split() for split in SPLITS
    }
    del lists["train"][0]  # A missing species must not shift the others.
    for species in (name for names in lists.values() for name in names):
        write(tmp_path / "CUB_200_2011/images" / species / "1.jpg", b"")
    assert {split: images.classes for split, images in open_dataset(str(tmp_path)).splits.items()} == lists


@pytest.mark.parametrize(
    ("name", "counts"),
    [("cifar_fs", [64, 16, 20]), ("tiered_imagenet", [351, 97, 160]), ("cub_chen2019", [100, 50, 50])],
)
def test_published_class_lists(tmp_path, real_data, name, counts):
    for path in (real_data("splits") / name).iterdir():
        write(tmp_path / path.name, path.read_bytes())
        for row in csv.reader(path.read_text().split()):
            write(tmp_path / "images" / row[0] / "1.jpg", b"")
    assert [len(images.classes) for images in open_dataset(str(tmp_path)).splits.values()] == counts


@pytest.fixture
def prepare_tfds(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("went online"))
    root = stored(tmp_path, easyfsl_csv)

    def prepare(examples):
        with tfds.core.registered.skip_registration():

            class Tiny(tfds.core.GeneratorBasedBuilder):
                VERSION = tfds.core.Version("1.0.0")
                code_path = tmp_path / "tiny.py"

                def _info(self):
                    label = tfds.features.ClassLabel(names=CLASSES[::-1])
                    features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
                    return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

                def _split_generators(self, manager):
                    return {split: self._generate_examples(chosen) for split, chosen in examples.items()}

                def _generate_examples(self, chosen):
                    for key, (c, i, label) in enumerate(chosen):
                        path = root / "images" / CLASSES[c] / file_name(c, i)
                        yield key, {"image": str(path), "label": label}

        builder = Tiny(data_dir=tmp_path / "tfds", file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        return builder.data_dir

    return prepare


def test_tfds_keeps_splits_that_differ_in_classes(prepare_tfds):
    examples = {s.replace("val", "validation"): [(c, i, CLASSES[c]) for c, i in members(s)] for s in SPLITS}
    folder = prepare_tfds(examples)
    for data in ("tfds:tiny", "tfds:tiny:1.0.0", f"tfds:{folder}", str(folder)):
        assert_same(open_dataset(data))
    with pytest.raises(UserError, match="no prepared TFDS data set 'dtd'"):
        open_dataset("tfds:dtd")
    info = Path(folder, "dataset_info.json")
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(UserError, match="not stored as ArrayRecord"):
        open_dataset("tfds:tiny")


def test_tfds_merges_splits_by_image_and_drops_the_unlabelled(prepare_tfds):
    train = [(c, i, CLASSES[c]) for i in (0, 1) for c in (1, 0)]
    prepare_tfds({"train": train, "test": [(0, 2, CLASSES[0]), (5, 0, -1), (1, 2, CLASSES[1])]})
    images = open_dataset("tfds:tiny").splits["all"]
    assert images.classes == CLASSES[:2]
    np.testing.assert_array_equal([images.open(index) for index in range(len(images))], stacked("train"))


def test_tfds_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match=r"fsljax\[tfds\]"):
        open_dataset("tfds:dtd")
