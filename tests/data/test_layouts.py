"""One seeded data set, written in every layout, reads back with the same classes and splits."""

import csv
import io
import json
import random
import unicodedata
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from fsljax.data.layout import Layout
from fsljax.data.sources import open_dataset

WORDS = ["red fox", "red deer", "Écureuil", "猫", "Mk 2 tank", "sea-lion", "o'possum", "yak, wild", "Emu"]
SPLITS = ("train", "val", "test")


class Photo(NamedTuple):
    number: int  # Also its one pixel's value, by which it is known again.
    stem: str
    label: str
    split: str

    @property
    def file(self):
        return f"{self.stem}.png"

    @property
    def png(self):
        Image.new("L", (1, 1), self.number).save(stream := io.BytesIO(), "PNG")
        return stream.getvalue()


class Writer:
    def __init__(self, root, seed):
        self.root, self.rng = root, random.Random(seed)
        self.classes = self.rng.sample(WORDS, 6)
        each = [(label, SPLITS[n // 2]) for n, label in enumerate(self.classes)] * self.rng.randint(3, 4)
        self.rng.shuffle(each)
        stem = self.rng.choice(["{}", "IMG {:03d} (1)", "a.b-{}"])
        self.photos = [Photo(n, stem.format(n), *pair) for n, pair in enumerate(each)]

    def of(self, split):
        return [photo for photo in self.photos if photo.split == split]

    def put(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def images(self, place=lambda p: f"images/{p.file}"):
        for photo in self.photos:
            self.put(place(photo), photo.png)

    def table(self, name, titles, rows):
        """With any separator, line ending, order of columns, and perhaps a caption."""
        order = self.rng.sample(range(len(titles)), len(titles))
        separator, ending = self.rng.choice(",;\t|"), self.rng.choice(["\n", "\r\n"])
        writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending)
        writer.writerows(self.rng.choice([[], [["Field survey"], []]]))
        writer.writerows([row[place] for place in order] for row in [titles, *rows])
        self.put(name, text.getvalue())


def class_folders(w):
    w.images(lambda p: f"{unicodedata.normalize('NFD' if p.number % 2 else 'NFC', p.label)}/{p.file}")
    w.put(f"{w.classes[0]}/notes.txt", "Taken in May.")


def split_folders_by_other_names(w):
    names = {"train": "seg_train/seg_train", "val": "ValidationData", "test": "Test set"}
    w.images(lambda p: f"{names[p.split]}/{p.label}/{p.file}")


def folders_within_classes(w):
    w.images(lambda p: f"images/{p.label}/day {p.number % 2}/{p.file}")
    w.put("meta/README", "")
    return Layout(top_folders=True)


def classes_within_folders(w):
    w.images(lambda p: f"{['indoors', 'outdoors'][p.number % 2]}/{p.label}/{p.file}")
    return Layout(class_level="2")


def class_in_the_name(w):
    w.images(lambda p: f"{p.split}/{p.label}_{p.number}.png")
    return Layout(class_pattern=r"(.+)_\d+$")


def a_table_a_split(w):
    w.images()
    for split in SPLITS:
        w.table(f"{split}.csv", ["picture", "animal"], [(p.file, p.label) for p in w.of(split)])


def numbers_that_restart_in_each_split(w):
    w.images(lambda p: f"{p.split}_images/{w.of(p.split).index(p)}.png")
    for split in SPLITS:
        w.table(f"{split}_labels.csv", ["id", "breed"], list(enumerate(p.label for p in w.of(split))))


def ids_and_a_split_column(w):
    w.images()
    rows = [(p.stem, p.label, p.split.upper(), p.number / 7) for p in w.photos]
    w.table("annotations/all.tsv", ["Image ID", "Target", "Usage", "weight"], rows)


def one_hot(w):
    w.images()
    rows = [(p.file, *(float(p.label == label) for label in w.classes)) for p in w.photos]
    w.table("GroundTruth.csv", ["image", *w.classes], rows)


def columns_by_name(w):
    w.images()
    w.table("a.csv", ["x", "y", "label"], [(p.file, p.label, p.number % 2) for p in w.photos])
    w.table("b.csv", ["x", "label"], [(p.file, p.number % 3) for p in w.photos])
    return Layout(labels="a.csv", image_column="x", label_column="y")


def spaces_and_no_header(w):
    w.images()
    for split in SPLITS:
        w.put(f"{split}.txt", "".join(f"images/{p.file} {p.label}\n" for p in w.of(split)))


def label_first(w):
    w.images()
    line = '"{}" "images/{}"\n' if " " in w.photos[0].file else "{} images/{}\n"
    w.put("list.txt", "".join(line.format(p.label, p.file) for p in w.photos))


def spaces_and_boxes(w):
    w.images()
    w.put("list.txt", "".join(f"{p.stem} {p.label} {p.number} 2 30 40 {p.split}\n" for p in w.photos))


def paths_alone(w):
    w.images(lambda p: f"images/{p.label}/{p.file}")
    for split in SPLITS:
        w.put(f"splits/{split}.txt", "".join(f"{p.label}/{p.file}\n" for p in w.of(split)))


def class_lists(w):
    w.images(lambda p: f"images/{p.label}/{p.file}")
    for split in SPLITS:
        w.put(f"{split}.txt", "\n".join(sorted({p.label for p in w.of(split)})))


def hub_image_folder(w):
    w.images(lambda p: f"{p.split}/{p.file}")
    for split in SPLITS:
        lines = [json.dumps({"file_name": p.file, "animal": p.label}) for p in w.of(split)]
        w.put(f"{split}/metadata.jsonl", "\n".join(lines))


def json_by_image(w):
    w.images()
    w.put("labels.json", json.dumps({p.file: p.label for p in w.photos}))


def json_by_class(w):
    w.images()
    w.put("meta.json", json.dumps({c: [p.stem for p in w.photos if p.label == c] for c in w.classes}))


def json_by_column(w):
    w.images()
    w.put("data.json", json.dumps({"files": [p.file for p in w.photos], "y": [p.label for p in w.photos]}))


def json_under_a_key(w):
    w.images()
    w.put("dataset.json", json.dumps({"version": 1, "rows": [[p.file, p.label] for p in w.photos]}))


def closer_look(w):
    w.images()
    for split in SPLITS:
        names, labels = zip(*((p.file, w.classes.index(p.label)) for p in w.of(split)), strict=True)
        content = {"label_names": w.classes, "image_names": names, "image_labels": labels}
        w.put(f"{split}.json", json.dumps(content))


def coco(w):
    w.images()
    content = {
        "images": [{"id": p.number + 5, "file_name": p.file} for p in w.photos],
        "annotations": [
            {"image_id": p.number + 5, "category_id": w.classes.index(p.label)} for p in w.photos
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(w.classes)],
    }
    w.put("annotations/instances.json", json.dumps(content))


def arrays(w):
    for split in SPLITS:
        pixels = np.array([[[p.number]] for p in w.of(split)], np.uint8)
        np.savez(w.root / f"{split}.npz", images=pixels, labels=[p.label for p in w.of(split)])


def hub_parquet(w):
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    about = {"info": {"features": {"kind": {"_type": "ClassLabel", "names": w.classes}}}}
    (w.root / "data").mkdir()
    for split in SPLITS:
        for shard, photos in enumerate([w.of(split)[:1], w.of(split)[1:]]):
            images = [{"bytes": p.png, "path": p.file} for p in photos]
            table = pyarrow.table({"img": images, "kind": [w.classes.index(p.label) for p in photos]})
            table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
            parquet.write_table(table, w.root / f"data/{split}-{shard:05d}-of-00002.parquet")


UNSPLIT = [
    *(class_folders, folders_within_classes, classes_within_folders, one_hot, columns_by_name, label_first),
    *(json_by_image, json_by_class, json_by_column, json_under_a_key, coco),
]
SPLIT = [
    *(split_folders_by_other_names, class_in_the_name, a_table_a_split, numbers_that_restart_in_each_split),
    *(ids_and_a_split_column, spaces_and_no_header, spaces_and_boxes, paths_alone, class_lists),
    *(hub_image_folder, closer_look, arrays, hub_parquet),
]


def read_back(root, layout):
    return sorted(
        (images.open(index).getpixel((0, 0))[0], images.classes[label], split)
        for split, images in open_dataset(str(root), layout).splits.items()
        for index, label in enumerate(images.labels)
    )


@pytest.mark.parametrize("form", UNSPLIT + SPLIT)
def test_every_layout_reads_back_the_same(tmp_path, form):
    for seed in range(6):
        (root := tmp_path / str(seed)).mkdir()
        layout = form(writer := Writer(root, seed)) or Layout()
        expected = [(p.number, p.label, p.split if form in SPLIT else "all") for p in writer.photos]
        assert read_back(root, layout) == expected, seed
    pooled = Layout(**vars(layout) | {"pool_splits": True})
    assert read_back(root, pooled) == [(p.number, p.label, "all") for p in writer.photos]
