"""Files that lie with the images are used or named, and a doubtful layout gets advice that works."""

import argparse
import json
import os
import pickle
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from fsljax import cli
from fsljax.cli.layout import add_layout_flags, layout_of
from fsljax.config import Config, DataConfig
from fsljax.core import settings
from fsljax.core.errors import UserError
from fsljax.data import published, sources
from fsljax.data.benchmark import Benchmark
from fsljax.data.labels import delimited
from fsljax.data.layout import Layout
from fsljax.data.sources import open_dataset

FLAT = [f"images/{letter}.jpg" for letter in "abcd"]
FOLDERS = ["cat/a.jpg", "cat/b.jpg", "dog/c.jpg", "dog/d.jpg"]
PETS = {"cat": 2, "dog": 2}


def make(root, images, files=None):
    """Listing reads no image, so empty files will do."""
    for name, text in (dict.fromkeys(images, "") | (files or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return str(root)


def table(header, *tails):
    return "\n".join([header, *(f"{name}.jpg,{tail}" for name, tail in zip("abcd", tails, strict=True))])


def counts(data, layout=None):
    return {
        name: count
        for images in open_dataset(data, layout).splits.values()
        for name, count in zip(images.classes, np.bincount(images.labels).tolist(), strict=True)
    }


def advised(message):
    """The layout of each flag that a message offers."""
    add_layout_flags(parser := argparse.ArgumentParser())
    with_value = r"--(?:class-\w+|\w+-column|labels) (?:'[^']*'|\S*[^\s.,])(?: --skip-multi-label)?"
    flags = re.findall(f"{with_value}|--skip-multi-label|--keep-unlabelled", message)
    flags = [flag for flag in flags if not flag.endswith(("FILE", "NAME", "A,B,C"))]
    return [layout_of(parser.parse_args(shlex.split(flag))) for flag in flags]


@pytest.mark.parametrize(
    ("images", "files"),
    [
        (["x/cat_1.jpg", "x/cat_2.jpg", "x/dog_1.jpg", "x/dog_12.jpg"], {}),
        (["cat1.jpg", "cat2.jpg", "dog1.jpg", "dog2.jpg"], {}),
        (["train/cat.0.jpg", "train/cat.1.jpg", "train/dog.0.jpg", "train/dog.1.jpg", "test/1.jpg"], {}),
        (["01-cat.jpg", "02-dog.jpg", "03-cat.jpg", "04-dog.jpg"], {}),
        (["home/cat/a.jpg", "home/dog/b.jpg", "vet/cat/c.jpg", "vet/dog/d.jpg"], {}),
        ([f"data/{name}" for name in FOLDERS] + ["misc/e.jpg"], {}),
        (["cat/front/a.jpg", "cat/side/b.jpg", "dog/front/c.jpg", "dog/side/d.jpg"], {}),
        (FLAT, {"train.csv": table("file,owner,pet", "Al,cat", "Bo,cat", "Al,dog", "Bo,dog")}),
        (FLAT, {"train.csv": table("file,category,species", "pet,cat", "pet,cat", "pet,dog", "pet,dog")}),
        (FLAT, {"old.csv": table("f,y", *"1212"), "new.csv": table("f,y", "cat", "cat", "dog", "dog")}),
        (FOLDERS, {"labels.csv": table("file,label", *"1212")}),
        (FOLDERS, {"train.csv": "file,year\ncat/a.jpg,1\ncat/b.jpg,2\ndog/c.jpg,1\ndog/d.jpg,2"}),
        (
            ["may/a.jpg", "june/b.jpg", "may/c.jpg", "june/d.jpg"],
            {"info.csv": table("file,class", "cat", "cat", "dog", "dog")},
        ),
        (
            FLAT + [f"masks/{letter}.png" for letter in "efgh"],
            {"t.csv": table("in,out,y", "e.png,cat", "f.png,cat", "g.png,dog", "h.png,dog")},
        ),
    ],
)
def test_a_doubtful_layout_stops_with_advice_that_gives_the_classes(tmp_path, images, files):
    data = make(tmp_path, images, files)
    with pytest.raises(UserError) as refusal:
        open_dataset(data)
    assert PETS in [counts(data, layout) for layout in advised(str(refusal.value))]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.csv", table("file,label", "cat", "Cat", "dog", "dog"), "line 3: .*'cat' and 'Cat'"),
        ("train.csv", table("file,label", "cat", "cat.", "dog", "dog"), "line 3: .*full stop"),
        ("train.csv", table("file,label", "cat", "<b>cat</b>&nbsp;", "dog", "dog"), "line 3: .*markup"),
        ("train.csv", table("file,label", "cat", "cat", '"dog', "dog"), "line break.*quotes"),
        ("train.csv", table("file,label", "1", "1.0", "2", "2"), "'1' and '1.0'"),
        ("train.csv", table("file,label", "cat", "cat", "dog", "NaN"), "line 5: .*missing label"),
        ("train.csv", table("file,label", "cat", "cat|dog", "dog", "dog"), "line 3: .*several labels"),
        ("train.csv", table("file,label", "cat", "dog cat", "dog", "dog"), "several labels"),
        ("train.csv", table("file,label", "cat", "cat,dog", "dog", "dog"), "line 3: .*several labels"),
        ("train.csv", table("file,cat,dog", "1,0", "1,1", "0,1", "0,1"), r"line 3: .*labels \(cat, dog\)"),
        ("train.csv", table("file,cat,dog", "1,0", "0,0", "0,1", "0,1"), "line 3: .*no label"),
        ("train.csv", table("file,label,split", "a,0", "a,1", "b,0", "b,1"), "--split-column none"),
        ("train.csv", table("file,label,split", "a,val", "a,dev", "b,val", "b,val"), "'val' and 'dev' would"),
        ("train.csv", table("file,label,split", "a,val", "a,", "b,val", "b,val"), "3: the split is missing"),
        ("train.csv", "file,label\nupload/1/a.jpg,cat\nupload/1/b.jpg,dog", "There is images/a.jpg, but"),
        ("train.csv", "file,label\nb.jpg,cat\nA.png,dog", "line 3: .*There is images/a.jpg, but"),
        ("train.csv", "file,label\n", "train.csv.*no rows"),
        ("train.csv", "file\na.jpg\nb.jpg", "train.csv.*no labels"),
        ("train.csv", ",file\n0,a.jpg\n1,b.jpg", "train.csv.*no labels"),
        ("train.csv", "z,cat\na,cat\nb,dog", "line 1: found no image"),
        ("labels.jsonl", '{"file": "a.jpg", "label": ["cat", "dog"]}', "several labels"),
        ("train.txt", "\0a.jpg", "train.txt"),
        ("labels.ods", "", "labels.ods.*Save the sheet as a CSV"),
        ("Annotations/a.xml", "", "a.xml.*Annotations in this form"),
        ("yolo/a.txt", "0 .5 .5 .1 .1", "a.txt.*Annotations in this form"),
    ],
)
def test_what_is_wrong_with_the_labels_is_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        open_dataset(make(tmp_path, FLAT, {name: text}))


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("a.jpg Boeing 707\nb.jpg Boeing 747\nc.jpg Airbus 300", ["Airbus 300", "Boeing 707", "Boeing 747"]),
        ("a.jpg cat 0\nb.jpg dog 1", ["cat", "dog"]),
        ("a.jpg 3 1\nb.jpg 4 1", ["3", "4"]),
        ("7 a.jpg cat\n8 b.jpg dog\n9 c.jpg dog", ["cat", "dog"]),
        ("#Image Class ids\na.jpg 1 7\nb.jpg 2 7", ["1", "2"]),
        ("a.jpg,1.0\nb.jpg,1.2E+01", ["1", "12"]),
        ("a.jpg,1.0\nb.jpg,1.5", ["1.0", "1.5"]),
        ("a.jpg,a\nb.jpg,A", ["A", "a"]),
        ('"file" "label"\n"1" "a.jpg" "cat"\n"2" "b.jpg" "dog"', ["cat", "dog"]),
        ('"file","label"\n"1","a.jpg","cat"\n"2","b.jpg","dog"', ["cat", "dog"]),
        ("0,1\na.jpg,1\nb.jpg,0\nc.jpg,0", ["0", "1"]),
        ("file,label,traits\na.jpg,cat,1,2\nb.jpg,dog,3,4", ["cat", "dog"]),
        ("file,label\na.jpg,train\nb.jpg,test", ["test", "train"]),
    ],
)
def test_labels_are_neither_cut_nor_lengthened(tmp_path, text, classes):
    assert list(counts(make(tmp_path, FLAT, {"train.txt": text}))) == classes


def test_a_table_without_images_is_split_by_its_header(tmp_path):
    make(tmp_path, [], {"t.csv": "Figures, as published\n\nMethod;1-shot;Source\nsoc;69,28;Luo, 2021, p. 8"})
    found = delimited.read_titled(tmp_path / "t.csv", {"method"})
    assert (found.titles, found.rows) == (
        ["Method", "1-shot", "Source"],
        [(4, ["soc", "69,28", "Luo, 2021, p. 8"])],
    )
    assert not delimited.read_titled(tmp_path / "t.csv", {"class"}).rows


def test_naming_the_column_keeps_doubtful_labels(tmp_path, caplog):
    data = make(tmp_path, FLAT, {"train.csv": table("file,label", "Polish", "Polish", "polish", "polish")})
    assert counts(data, Layout(label_column="label")) == {"Polish": 2, "polish": 2}
    assert "'Polish' and 'polish'" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        {"label_names": ["pet", "pet"], "image_names": FOLDERS, "image_labels": [0, 0, 1, 1]},
        {"class_names": ["pet", "pet"], "class_roots": ["cat", "dog"]},
    ],
)
def test_two_labels_with_one_name_stay_apart(tmp_path, content):
    assert list(counts(make(tmp_path, FOLDERS, {"test.json": json.dumps(content)})).values()) == [2, 2]


def test_only_a_whole_number_loses_its_decimal_point(tmp_path):
    labels = "Model 2.0", "Model 2", 3.0, 3
    lines = [json.dumps({"file": name, "label": label}) for name, label in zip(FLAT, labels, strict=True)]
    found = counts(make(tmp_path, FLAT, {"labels.jsonl": "\n".join(lines)}))
    assert found == {"Model 2.0": 1, "Model 2": 1, "3": 2}


@pytest.mark.parametrize(
    ("name", "text", "why"),
    [
        ("more.tar.gz", "", "Unpack"),
        ("cat/more.zip", "", "Unpack"),
        ("labels.xls", "", "Save the sheet"),
        ("train.pkl", "", "Arrays"),
        ("labels.csv", table("file,label", *"1122"), "The folders give the classes"),
        ("sizes.csv", table("file,width", *"1212"), "The folders give the classes"),
        ("prices.csv", "item,price\nfood,3", "lists neither"),
        ("train.csv", "", "no rows"),
    ],
)
def test_what_lies_beside_class_folders_is_named(tmp_path, caplog, name, text, why):
    assert counts(make(tmp_path, FOLDERS, {name: text})) == PETS
    assert re.search(f"Not using {name}.*{why}", caplog.text)


def test_arrays_are_named_by_their_entries(tmp_path, caplog):
    np.savez(tmp_path / "train.npz", x=np.zeros((4, 2, 2)), y=np.zeros(4))
    with pytest.raises(UserError, match=r"needs an entry data .* has x, y"):
        open_dataset(str(tmp_path))
    np.savez(tmp_path / "train.npz", data=np.zeros((4, 8)), labels=np.zeros(4))
    assert counts(make(tmp_path, FOLDERS)) == PETS
    assert "train.npz (entries: data, labels)" in caplog.text


def test_an_archive_is_named_where_listed_images_are_missing(tmp_path):
    with pytest.raises(UserError, match=r"line 2: .*images.zip.*Unpack"):
        open_dataset(make(tmp_path, ["images.zip"], {"train.csv": table("file,label", *"1122")}))


def test_an_unlabelled_split_is_no_class(tmp_path, caplog):
    assert counts(make(tmp_path, [f"training_set/{name}" for name in FOLDERS] + ["test_set/e.jpg"])) == PETS
    assert "not splits of class folders: test_set" in caplog.text


def test_a_competitions_unlabelled_test_list_is_left_out(tmp_path, caplog):
    files = {"train.csv": table("id,y", "cat", "cat", "dog", "dog"), "test.csv": "id\ne.jpg"}
    assert counts(make(tmp_path, [*FLAT, "images/e.jpg"], files)) == PETS
    assert re.search("Not using test.csv.*no labels", caplog.text)
    assert "no list names: images/e.jpg" in caplog.text


@pytest.mark.parametrize("extra", ["{}_mask.png", "{}.png", "{}_s.jpg", "tn_{}.jpg", "thumbs/{}.jpg"])
def test_masks_and_thumbnails_get_a_warning(tmp_path, caplog, extra):
    open_dataset(make(tmp_path, [*FOLDERS, "face mask/e.jpg"]))
    assert not caplog.text
    open_dataset(make(tmp_path, [f"cat/{extra.format(stem)}" for stem in "ab"]))
    assert "masks or thumbnails" in caplog.text


def test_nested_folders_are_noted_unless_they_are_omniglots(tmp_path, caplog):
    omniglot = make(tmp_path / "o", [f"{a}/character0{n}/1.png" for a in ("Greek", "Latin") for n in (1, 2)])
    assert len(counts(omniglot)) == 4 and not caplog.text
    visits = make(tmp_path / "v", [f"{pet}/visit_{n}/1.png" for pet in PETS for n in (1, 2)])
    assert len(counts(visits)) == 4
    assert counts(visits, advised(caplog.text)[0]) == PETS


def test_a_stored_run_is_not_asked_again(tmp_path):
    config = DataConfig(make(tmp_path, [f"{f}/{s}/1.png" for f in ("fig", "plum") for s in ("ripe", "raw")]))
    with pytest.raises(UserError, match="--class-level"):
        Benchmark(config)
    assert Benchmark(config, stored={}).dataset.splits["all"].classes[0] == "fig/raw"


def test_a_reader_of_ones_own_is_appended_and_takes_only_the_root(tmp_path):
    pets = open_dataset(make(tmp_path / "a", FOLDERS))
    sources.READERS.append(lambda root: pets if root.name == "b" else None)
    try:
        assert counts(make(tmp_path / "b", FLAT)) == PETS
    finally:
        sources.READERS.pop()


def test_the_folder_is_scanned_once(tmp_path, monkeypatch):
    data = make(tmp_path, [f"set/{name}" for name in FOLDERS], {"set/train.csv": "", "set/val.pkl": ""})
    listed, walk = [], os.walk
    monkeypatch.setattr(
        os,
        "walk",
        lambda folder, **options: listed.append(os.path.basename(folder)) or walk(folder, **options),
    )
    assert counts(data) == PETS
    assert listed.count("cat") == 1


def test_part_of_a_split_benchmark_does_not_pass_for_the_whole(tmp_path, caplog):
    splits = published.benchmarks()["CIFAR-FS"].splits
    Benchmark(DataConfig(make(tmp_path, [f"{split}/{c}/1.jpg" for split in splits for c in splits[split]])))
    assert "has 100 images and CIFAR-FS has 60000" in caplog.text


@pytest.mark.parametrize("name", ["miniImageNet", "tieredImageNet", "CIFAR-FS", "CUB"])
def test_an_unsplit_benchmark_gets_its_published_split(tmp_path, caplog, name):
    splits = published.benchmarks()[name].splits
    sizes = {"tieredImageNet": [351, 97, 160], "CUB": [100, 50, 50]}.get(name, [64, 16, 20])
    assert [len(classes) for classes in splits.values()] == sizes
    path = make(tmp_path, [f"{label}/1.jpg" for classes in splits.values() for label in classes])
    (data := Benchmark(DataConfig(path))).split_by_class(5)
    assert {split: images.classes for split, images in data.dataset.splits.items()} == splits
    assert data.dataset.benchmark == name and "cannot be set against published" in caplog.text
    (data := Benchmark(DataConfig(path, split_seed=1))).split_by_class(5)
    assert data.dataset.benchmark == "" and "not the published one" in caplog.text


def test_check_writes_its_findings_as_json_and_needs_no_jax(tmp_path):
    for value, name in enumerate(["training_set/cat/1.png", "training_set/dog/1.png", "test_set/cat/1.png"]):
        make(tmp_path / "set", [name])
        Image.new("L", (2, 2), value).save(tmp_path / "set" / name)
    words = ["data", "check", str(tmp_path / "set"), "--json", str(out := tmp_path / "out.json")]
    script = "import sys, fsljax.cli; print(fsljax.cli.main(sys.argv[1:]), 'jax' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True).stdout
    assert printed.endswith("1 False\n")
    found = json.loads(out.read_text())
    assert found["format"] and found["splits"] == {"train": {"cat": 1, "dog": 1}, "test": {"cat": 1}}
    assert "--pool-splits" in found["errors"][0] and "too few" in " ".join(found["warnings"])
    assert cli.main([*words, "--pool-splits"]) == 0
    assert json.loads(out.read_text())["splits"] == {"all": {"cat": 2, "dog": 1}}
    assert cli.main([*words, "--labels", "gone.csv"]) == 1
    found = json.loads(out.read_text())
    assert found["splits"] == {} and "gone.csv" in found["errors"][0]


def test_parquet_that_is_unlabelled_damaged_or_without_its_extra(tmp_path, monkeypatch, caplog):
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    for split, labels in ("train", [0, 1]), ("test", [-1, -1]):
        rows = pyarrow.table({"image": [b"first", b"second"], "label": labels})
        parquet.write_table(rows, tmp_path / f"{split}.parquet")
    images = open_dataset(str(tmp_path)).splits["all"]
    assert pickle.loads(pickle.dumps(images)).records[1] == b"second"
    assert "2 images with no label in test.parquet" in caplog.text
    assert counts(str(tmp_path / "train.parquet")) == {"0": 1, "1": 1}
    make(tmp_path, ["test.parquet"])
    with pytest.raises(UserError, match=r"test.parquet as Parquet"):
        open_dataset(str(tmp_path))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match=r"fsljax\[parquet\]"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize(
    "given", [{"class_level": "top"}, {"class_pattern": "(a"}, {"class_pattern": "a"}, {"labels": "a.xls"}]
)
def test_a_mistyped_setting_is_refused(tmp_path, given):
    with pytest.raises(UserError, match=r"--class-|Save the sheet"):
        open_dataset(make(tmp_path, [*FOLDERS, "a.xls"]), Layout(**given))


@pytest.mark.parametrize(
    "name",
    [
        *("eval.episodes", "eval.repeats", "eval.way", "eval.shots", "eval.queries", "eval.image_size"),
        *("cos.crops", "cos.clusters", "train.batch_size", "train.validation.episodes", "runtime.workers"),
    ],
)
def test_sizes_past_the_limits_are_refused(name):
    with pytest.raises(UserError, match=f"{name} must be .* at most"):
        settings.override(Config(), name, "1000000000")
