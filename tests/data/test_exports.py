"""What labelling tools and spreadsheets export is read with no flag, and the advised flags work."""

import csv
import io
import json
import re
import sys
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import pytest

from fsljax.config import DataConfig
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark
from fsljax.data.labels import table_choice
from fsljax.data.layout import Layout
from fsljax.data.sources import open_dataset
from tests.data.test_labels import advised, make

TRUTH = {"a": "cat", "b": "cat", "été (2)": "red fox", "d": "red fox"}
UNLABELLED = "e"
STEMS = [*TRUTH, UNLABELLED]
STORED = {"été (2)": "été_2"}  # An upload loses its spaces and brackets.
PHOTOS = [f"photos/{stem}.jpg" for stem in STEMS]


def labels(data, layout=None):
    """Maps the stem that each image had before any upload to its class."""
    original = {stored: stem for stem, stored in STORED.items()}
    return {
        original.get(stem := re.sub(r".*/(0123abcd-)?|\.jpg$", "", name), stem): images.classes[label]
        for images in open_dataset(data, layout).splits.values()
        for name, label in zip(images.names, images.labels, strict=True)
    }


def readings(data, layout=None):
    """Returns the labels under each set of flags that the refusal of `data` advises."""
    with pytest.raises(UserError) as refusal:
        open_dataset(data, layout)
    return [labels(data, each) for each in advised(str(refusal.value))]


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def uploaded(stem):
    return f"0123abcd-{STORED.get(stem, stem)}.jpg"


def answer(*choices, field="animal", **more):
    return {"result": [{"from_name": field, "type": "choices", "value": {"choices": choices}}], **more}


def studio_json(tasks):
    guess = [answer("predicted")]
    return json.dumps([{"data": {"photo": url}, "annotations": a, "predictions": guess} for url, a in tasks])


def studio_records(tasks):
    for number, (url, annotations) in enumerate(tasks):
        for each in [a for a in annotations if not a.get("was_cancelled")] if annotations else [{}]:
            record = {"photo": url, "id": number, "annotator": 1, "annotation_id": number, "lead_time": 1.5}
            for result in each.get("result", []):
                value = result["value"]
                choices = value.get("choices", ())
                record[result["from_name"]] = choices[0] if len(choices) == 1 else value
            yield record


def studio_json_min(tasks):
    return json.dumps(list(studio_records(tasks)))


def studio_csv(tasks, separator=","):
    records = list(studio_records(tasks))
    titles = sorted({title for record in records for title in record})
    cells = [[record.get(title, "") for title in titles] for record in records]
    rows = [[json.dumps(cell) if isinstance(cell, dict) else cell for cell in row] for row in cells]
    return as_csv([titles, *rows], quoting=csv.QUOTE_NONNUMERIC, delimiter=separator)


STUDIO = {"p.json": studio_json, "min.json": studio_json_min, "p.csv": studio_csv}
STUDIO["p.tsv"] = lambda tasks: studio_csv(tasks, "\t")
ADDRESSES = {  # How the tool names an image, and where the user keeps it.
    "upload folder": (lambda s: f"/data/upload/3/{quote(uploaded(s))}", lambda s: f"upload/3/{uploaded(s)}"),
    "copied uploads": (lambda s: f"/data/upload/3/{quote(uploaded(s))}", lambda s: f"all/{uploaded(s)}"),
    "originals": (lambda s: f"/data/upload/3/{quote(uploaded(s))}", lambda s: f"may/{s}.jpg"),
    "local files": (lambda s: f"/data/local-files/?d=may/{quote(s)}.jpg", lambda s: f"may/{s}.jpg"),
    "bucket": (lambda s: f"https://example.com/b/{quote(s)}.jpg?signature=a/b", lambda s: f"may/{s}.jpg"),
}


def studio(root, name, changed=None, images=PHOTOS):
    answers = {stem: [answer(label)] for stem, label in TRUTH.items()} | (changed or {})
    tasks = [(f"/data/local-files/?d=photos/{quote(stem)}.jpg", each) for stem, each in answers.items()]
    return make(root, images, {name: STUDIO[name](tasks)})


@pytest.mark.parametrize("name", STUDIO)
@pytest.mark.parametrize("place", ADDRESSES)
def test_label_studio_in_every_form_wherever_the_images_are(tmp_path, caplog, name, place):
    address, file = ADDRESSES[place]
    skipped = answer("wrong", was_cancelled=True)
    tasks = [(address(UNLABELLED), [])] + [(address(s), [skipped, answer(c)]) for s, c in TRUTH.items()]
    data = make(tmp_path, [*map(file, STEMS), "upload/4/other.jpg"], {name: STUDIO[name](tasks)})
    assert labels(data) == labels(data, Layout(labels=name)) == TRUTH
    assert re.search("have no label.*e.jpg", caplog.text) and "upload/4/other.jpg" in caplog.text


@pytest.mark.parametrize("name", STUDIO)
def test_the_majority_of_annotators_decides_and_a_tie_is_left_out(tmp_path, caplog, name):
    votes = {"a": [answer("red fox"), answer("cat"), answer("cat")], "e": [answer("cat"), answer("red fox")]}
    assert labels(studio(tmp_path, name, votes)) == TRUTH
    assert re.search("no majority.*e.jpg", caplog.text) and re.search("majority's label.*a.jpg", caplog.text)


def test_the_ground_truth_overrides_the_other_annotators(tmp_path):
    votes = {"a": [answer("red fox"), answer("red fox"), answer("cat", ground_truth=True)]}
    assert labels(studio(tmp_path, "p.json", votes)) == TRUTH


@pytest.mark.parametrize("name", STUDIO)
def test_several_choices_stop_with_a_flag_that_leaves_them_out(tmp_path, name):
    assert readings(studio(tmp_path, name, {"e": [answer("cat", "red fox")]})) == [TRUTH]


@pytest.mark.parametrize("name", STUDIO)
def test_two_questions_stop_even_beside_project_folders(tmp_path, name):
    both = {"result": answer("cat")["result"] + answer("sharp", field="quality")["result"]}
    assert TRUTH in readings(studio(tmp_path, name, {"a": [both]}, [*PHOTOS, "4/other.jpg"]))


@pytest.mark.parametrize("name", STUDIO)
def test_a_taxonomy_gives_its_path_and_boxes_do_not_compete(tmp_path, name):
    box = {"from_name": "parts", "value": {"x": 1, "y": 2, "rectanglelabels": ["ear"]}}
    taxon = {"from_name": "animal", "value": {"taxonomy": [["bird", "wren"]]}}
    assert labels(studio(tmp_path, name, {"e": [{"result": [box, taxon]}]})) == TRUTH | {"e": "bird/wren"}


def test_two_uploads_of_one_name_do_not_share_an_original(tmp_path):
    tasks = [(f"/data/upload/3/{prefix}-a.jpg", [answer("cat")]) for prefix in ("0123abcd", "4567abcd")]
    tasks.append((f"/data/upload/3/{uploaded('b')}", [answer("cat")]))
    with pytest.raises(UserError, match=r"entry 1: found no image"):
        open_dataset(make(tmp_path, PHOTOS, {"p.json": studio_json(tasks)}))


def test_an_export_with_no_labels_does_not_make_project_folders_classes(tmp_path):
    with pytest.raises(UserError, match="no image has a label"):
        open_dataset(studio(tmp_path, "p.json", {stem: [] for stem in TRUTH}, [*PHOTOS, "4/other.jpg"]))


def test_an_export_that_contradicts_class_folders_stops(tmp_path):
    sorted_wrongly = TRUTH | {"a": "red fox"}
    data = studio(tmp_path, "p.json", images=[f"{c}/{stem}.jpg" for stem, c in sorted_wrongly.items()])
    assert readings(data) == [TRUTH, sorted_wrongly]


def test_the_same_labels_in_two_files_need_no_choice(tmp_path):
    studio(tmp_path, "p.json")
    assert labels(studio(tmp_path, "p.csv")) == TRUTH


def cvat_xml(inside, subset=lambda stem: ""):
    images = [
        f'<image name="{s}.jpg" subset="{subset(s)}">{inside(s) if s in TRUTH else ""}</image>' for s in STEMS
    ]
    meta = "<meta><task><labels><label><name>unused</name></label></labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{meta}{"".join(images)}</annotations>'


def tag(stem):
    return f"<tag label={quoteattr(TRUTH[stem])} source='manual'/>"


def sample(stem):
    def classification(label):
        return label and {"_id": {"$oid": "5e"}, "_cls": "Classification", "tags": [], "label": label}

    fields = {"ground_truth": classification(TRUTH.get(stem)), "predictions": classification("cat")}
    return {
        "filepath": f"data/{stem}.jpg",
        "tags": ["train"],
        "metadata": None,
        "_media_type": "image",
        **fields,
    }


CLASSES = ["red fox", "cat"]
NUMBERS = {stem: CLASSES.index(label) for stem, label in TRUTH.items()} | {UNLABELLED: None}
OTHER_TOOLS = {
    "CVAT tags": {"annotations.xml": cvat_xml(lambda stem: f"<box label='ear'/>{tag(stem)}")},
    "CVAT boxes": {"annotations.xml": cvat_xml(lambda stem: f"<box label='{TRUTH[stem]}'/>" * 2)},
    "CVAT list": {
        "default.txt": "".join(f'"{s}".jpg {"" if n is None else n}\n' for s, n in NUMBERS.items()),
        "Synsets.txt": "\n".join(CLASSES),
    },
    "FiftyOne numbers": {"labels.json": json.dumps({"classes": CLASSES, "labels": NUMBERS})},
    "FiftyOne numbers as text": {
        "labels.json": json.dumps(
            {"classes": CLASSES, "labels": {s: n and str(n) for s, n in NUMBERS.items()}}
        )
    },
    "FiftyOne names": {"labels.json": json.dumps({"classes": None, "labels": TRUTH | {UNLABELLED: None}})},
    "FiftyOne confidences": {
        "labels.json": json.dumps(
            {"classes": CLASSES, "labels": {s: [{"label": n, "confidence": 1}] for s, n in NUMBERS.items()}}
        )
    },
    "FiftyOne samples": {
        "samples.json": json.dumps({"samples": list(map(sample, STEMS))}),
        "metadata.json": json.dumps({"name": "pets", "sample_fields": [{"name": "id", "ftype": "ObjectId"}]}),
    },
    "FiftyOne CSV": {
        "labels.csv": as_csv([("filepath", "animal.label"), *((f"{s}.jpg", TRUTH.get(s)) for s in STEMS)])
    },
}


@pytest.mark.parametrize("form", OTHER_TOOLS)
def test_cvat_and_fiftyone(tmp_path, caplog, form):
    assert labels(make(tmp_path, [f"data/{stem}.jpg" for stem in STEMS], OTHER_TOOLS[form])) == TRUTH
    assert re.search(r"have no label in \S+: (data/)?e\b", caplog.text)
    assert "Synsets" not in caplog.text


def test_a_cvat_projects_subsets_are_splits(tmp_path):
    def subset(stem):
        return "Train" if TRUTH.get(stem) == "cat" else "Test"

    images = [f"images/{name}/{stem}.jpg" for stem in STEMS for name in ("Train", "Test")]
    splits = open_dataset(make(tmp_path, images, {"annotations.xml": cvat_xml(tag, subset)})).splits
    assert splits["train"].names == ["images/Train/a.jpg", "images/Train/b.jpg"]
    assert splits["test"].classes == ["red fox"]


@pytest.mark.parametrize(("form", "folder"), [("CVAT tags", "images"), ("FiftyOne numbers", "data")])
def test_each_of_several_exports_labels_the_images_beside_it(tmp_path, form, folder):
    for task in "may", "june":
        make(tmp_path / task, [f"{folder}/{stem}.jpg" for stem in STEMS], OTHER_TOOLS[form])
    names = open_dataset(str(tmp_path)).splits["all"].names
    assert sorted(names) == sorted(f"{task}/{folder}/{s}.jpg" for task in ("may", "june") for s in TRUTH)


def test_a_large_export_still_overrides_project_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(table_choice, "_MAX_TABLE_BYTES", 10)
    assert labels(studio(tmp_path, "p.csv", images=[*PHOTOS, "4/other.jpg"])) == TRUTH


def test_a_cvat_attribute_can_be_the_class(tmp_path):
    xml = cvat_xml(lambda s: f"<tag label='animal'><attribute name='kind'>{TRUTH[s]}</attribute></tag>")
    assert TRUTH in readings(make(tmp_path, PHOTOS, {"annotations.xml": xml}))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("annotations.xml", "<annotations><image", "not valid XML"),
        ("annotations.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("labels.json", '{"classes": ["cat"], "labels": {"a": -1}}', "entry 1: there is no class number -1"),
        ("labels.json", '[{"data": {"image": "a.jpg"}, "annotations": [3]}]', "Export it again"),
        ("labels.csv", "<!DOCTYPE html><html>Sign in</html>", "is a web page.*Download it again"),
        ("labels.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_broken_export_is_named(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        open_dataset(make(tmp_path, PHOTOS, {name: text}))


def workbook(root, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(root / "survey.xlsx")
    return make(root, [*PHOTOS, "~$survey.xlsx"])


ROWS = [("Photo", "Species"), *((f"{stem}.jpg", label) for stem, label in TRUTH.items())]


def test_excel_below_a_title_and_behind_a_sheet_of_notes(tmp_path):
    shifted = [("Survey, spring",), (), *((None, *row) for row in ROWS)]
    data = workbook(tmp_path, Notes=[("Taken in May",)], Photos=shifted)
    assert labels(data) == labels(data, Layout(labels="survey.xlsx")) == TRUTH


def test_excel_numbers_name_images_and_classes(tmp_path):
    make(tmp_path, ["photos/7.jpg", "photos/8.jpg"])
    assert labels(workbook(tmp_path, Sheet=[("id", "label"), (7, 1.0), (8.0, 2)])) == {"7": "1", "8": "2"}


def test_sheets_are_splits_or_a_choice(tmp_path):
    data = workbook(tmp_path, train=ROWS[:3], test=ROWS[:1] + ROWS[3:])
    assert {split: each.classes for split, each in open_dataset(data).splits.items()} == {
        "train": ["cat"],
        "test": ["red fox"],
    }
    data = workbook(tmp_path, **{"First try": [*ROWS[:-1], ("d.jpg", "cat")], "Checked": ROWS})
    assert readings(data) == [TRUTH | {"d": "cat"}, TRUTH]
    assert (
        labels(workbook(tmp_path, A=ROWS[:3], B=ROWS[3:]), Layout(labels="survey.xlsx#A,survey.xlsx#B"))
        == TRUTH
    )


def test_excel_that_is_damaged_or_without_its_extra(tmp_path, monkeypatch):
    pytest.importorskip("openpyxl")
    data = make(tmp_path, PHOTOS, {"labels.xlsx": "half a download"})
    with pytest.raises(UserError, match=r"labels.xlsx is damaged"):
        open_dataset(data)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(UserError, match=r"fsljax\[excel\]"):
        open_dataset(data)
    assert labels(make(tmp_path, [], {"labels.csv": as_csv(ROWS)})) == TRUTH


@pytest.mark.parametrize("title", ["Finding Labels", "Finding"])
def test_the_table_that_covers_the_images_wins(tmp_path, title):
    findings = TRUTH | {"e": "cat|red fox"}
    rows = [
        (f"{stem}.jpg", label, "PA" if n % 2 else "AP") for n, (stem, label) in enumerate(findings.items())
    ]
    files = {
        "entries.csv": as_csv([("Image", title, "View"), *rows]),
        "bbox.csv": as_csv([("Image", "Kind", "x"), ("a.jpg", "spot", 1), ("b.jpg", "line", 2)]),
        "test_list.txt": "a.jpg\nd.jpg",
    }
    assert readings(make(tmp_path, PHOTOS, files))[0] == TRUTH


def test_a_large_table_of_something_else_does_not_win(tmp_path):
    cameras = [(f"{stem}.jpg", ("Canon", "Nikon")[n % 2]) for n, stem in enumerate(STEMS)]
    files = {"exif.csv": as_csv([("file", "camera"), *cameras]), "mine.csv": as_csv([ROWS[0], *ROWS[2:4]])}
    assert {"b": "cat", "été (2)": "red fox"} in readings(make(tmp_path, PHOTOS, files))


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, ("e.jpg", "cat;red fox")],
        [*ROWS, ("e.jpg", "cat"), ("e.jpg", "red fox")],
        [
            ("file", "cat", "red fox"),
            *((f"{s}.jpg", TRUTH.get(s) != "red fox", TRUTH.get(s) != "cat") for s in STEMS),
        ],
    ],
)
def test_each_way_to_write_several_labels_has_advice_that_works(tmp_path, caplog, rows):
    assert TRUTH in readings(make(tmp_path, PHOTOS, {"labels.csv": as_csv(rows)}))
    assert "1 images with several labels: photos/e.jpg" in caplog.text


@pytest.mark.parametrize("name", ["train.csv", "labels.csv", "sheet.csv"])
def test_an_empty_label_column_is_named_and_not_passed_over(tmp_path, name):
    rows = [("file", "label", "owner"), *((f"{stem}.jpg", "", label) for stem, label in TRUTH.items())]
    data = make(tmp_path, PHOTOS, {name: as_csv(rows)})
    with pytest.raises(UserError, match="its column label is empty"):
        open_dataset(data)
    assert readings(data) == [TRUTH]


def test_a_named_column_need_not_be_in_a_competitions_test_list(tmp_path):
    rows = [
        ("file", "kind", "owner"),
        *((f"{s}.jpg", c, "AB"[n % 2]) for n, (s, c) in enumerate(TRUTH.items())),
    ]
    assert TRUTH in readings(make(tmp_path, PHOTOS, {"train.csv": as_csv(rows), "test.csv": "file\ne.jpg"}))


def test_a_run_from_before_these_rules_reads_its_data_as_it_did(tmp_path):
    def classes(config, stored=None):
        return Benchmark(config, stored).dataset.splits["all"].classes

    export = DataConfig(studio(tmp_path / "a", "p.json", images=[*PHOTOS, "4/other.jpg"]))
    folders = DataConfig(make(tmp_path / "b", ["cat/a.jpg", "dog/b.jpg", "no_label/c.jpg"]))
    rows = "file,label,owner\na.jpg,,Al\nb.jpg,,Al\nd.jpg,,Bo"
    table = DataConfig(make(tmp_path / "c", PHOTOS, {"labels.csv": rows}))
    before = {"splits": {}}
    assert classes(export, before) == ["4", "photos"]
    assert classes(folders, before) == ["cat", "dog", "no_label"]
    assert classes(table, before) == ["Al", "Bo"]
    assert classes(folders, {"splits": {}, "reading_rules": 2}) == classes(folders) == ["cat", "dog"]
