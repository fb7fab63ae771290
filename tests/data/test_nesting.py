"""A folder becomes a class only if it is one: not if it holds unlabelled photos, or a part of a class."""

import dataclasses

import pytest

from fsljax.core.errors import UserError
from fsljax.data.layout import Layout
from fsljax.data.sources import open_dataset
from tests.data.test_labels import FOLDERS, PETS, advised, counts, make

SUPPORT = Layout(top_folders=True)
ADDED = Layout(top_folders=True, known_classes=("heron", "wren"))


@pytest.mark.parametrize(
    "name", ["no_label", "_unlabeled", "Unlabelled photos", "unsorted/may", "toLabel", "not-labeled"]
)
@pytest.mark.parametrize("around", ["", "export/", "train/"])
def test_a_folder_of_unlabelled_photos_is_left_out_and_named(tmp_path, caplog, name, around):
    data = make(tmp_path, [around + path for path in (*FOLDERS, f"{name}/e.jpg")])
    assert counts(data) == counts(data, SUPPORT) == PETS
    assert name.partition("/")[0] in caplog.text
    assert len(counts(data, advised(caplog.text)[0])) == 3


@pytest.mark.parametrize(
    ("paths", "layout", "expected"),
    [
        ([f"sorted/{path}" for path in FOLDERS] + ["unsorted/e.jpg"], SUPPORT, PETS),
        ([f"unsorted/{path}" for path in FOLDERS], Layout(), PETS),
        ([*FOLDERS[1:], "cat/unsorted/a.jpg"], SUPPORT, PETS),
        (["a/cat/1.jpg", "b/cat/2.jpg", "a/no_label/3.jpg"], Layout(class_level="2"), {"cat": 2}),
        (["torn_label/1.jpg", "no_label/2.jpg"], SUPPORT, {"torn_label": 1, "no_label": 1}),
        ([*FOLDERS, "unknown/e.jpg"], SUPPORT, PETS | {"unknown": 1}),
    ],
)
def test_only_a_class_that_is_plainly_unlabelled_is_left_out(tmp_path, paths, layout, expected):
    assert counts(make(tmp_path, paths), layout) == expected


def test_a_table_may_label_the_photos_of_an_unlabelled_folder(tmp_path):
    rows = "file,label\na.jpg,cat\nb.jpg,dog\nc.jpg,no label"
    data = make(tmp_path, ["images/a.jpg", "unlabeled/b.jpg", "images/c.jpg"], {"labels.csv": rows})
    assert counts(data) == {"cat": 1, "dog": 1}


def test_nothing_but_unlabelled_photos_is_refused(tmp_path):
    with pytest.raises(UserError, match="only unlabelled images"):
        open_dataset(make(tmp_path, ["no_label/a.jpg"]))


@pytest.mark.parametrize(
    ("paths", "given"),
    [
        (["lark/day/1.jpg", "lark/night/2.jpg"], ""),
        (["lark/day/1.jpg", "lark/night/2.jpg"], "lark"),
        (["lark/male/1.jpg", "lark/female/2.jpg"], ""),
        (["lark/male/1.jpg", "lark/male/2.jpg"], ""),
        (["lark/york/male/1.jpg", "lark/york/female/2.jpg"], ""),
        (["lark/male/1.jpg", "lark/female/2.jpg", "notes/README"], ""),
        (["lark/male/1.jpg", "lark/female/2.jpg", "no_label/3.jpg", "4.jpg"], ""),
        (["train/lark/male/1.jpg", "train/lark/female/2.jpg"], ""),
        (["lark/part1/1.jpg", "lark/part2/2.jpg"], ""),
    ],
)
def test_one_new_class_in_subfolders_stops_with_both_readings(tmp_path, paths, given):
    data = f"{make(tmp_path, paths)}/{given}"
    with pytest.raises(UserError) as refusal:
        open_dataset(data, ADDED)
    layouts = [
        dataclasses.replace(ADDED, class_level=each.class_level) for each in advised(str(refusal.value))
    ]
    found = [counts(data, layout) for layout in layouts]
    assert len(found) == 2 and found.count({"lark": 2}) == 1


def test_a_new_classifier_is_asked_about_conditions_and_warned_otherwise(tmp_path, caplog):
    with pytest.raises(UserError, match="--class-level 0 gives 1: lark"):
        open_dataset(make(tmp_path / "a", ["lark/2024-05/1.jpg", "lark/night/2.jpg"]), SUPPORT)
    assert counts(make(tmp_path / "b", [f"pets/{path}" for path in FOLDERS]), SUPPORT) == PETS
    assert "--class-level 0 gives 1: pets" in caplog.text


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["lark/1.jpg"], {"lark": 1}),
        (["lark/1.jpg", "lark/night/2.jpg"], {"lark": 2}),
        (["lark/day/1.jpg", "lark/night/2.jpg", "owl/day/3.jpg"], {"lark": 2, "owl": 1}),
        ([f"images/{path}" for path in FOLDERS], PETS),
        ([f"more/{path}" for path in FOLDERS], PETS),
        (["may/wren/day/1.jpg", "may/wren/night/2.jpg"], {"wren": 2}),
        (["may/heron/1.jpg", "may/owl/2.jpg"], {"heron": 1, "owl": 1}),
    ],
)
def test_an_addition_that_has_one_reading_needs_no_flag(tmp_path, paths, expected):
    assert counts(make(tmp_path / "more", paths), ADDED) == expected
