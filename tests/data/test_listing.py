"""Label files that are incomplete or that repeat file names are matched to the right images, or refused."""

import pytest

from fsljax.core.errors import UserError
from fsljax.data.labels import finder
from fsljax.data.layout import Layout
from fsljax.data.sources import open_dataset
from tests.data.test_exports import answer, labels, readings, studio_json


def write(root, images, **texts):
    """Makes empty images, and a text file `name.suffix` for each keyword `name_suffix`."""
    for name, text in (
        dict.fromkeys(images, "") | {k.replace("_", "."): v for k, v in texts.items()}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return str(root)


@pytest.mark.parametrize("names", ["", "cat\n"])
def test_class_numbers_without_a_name_are_refused(tmp_path, names):
    data = write(tmp_path, ["a.jpg", "b.jpg"], train_txt="a.jpg 0\nb.jpg 1\n", synsets_txt=names)
    with pytest.raises(UserError, match=r"synsets\.txt has no name for class"):
        open_dataset(data)
    assert readings(data) == [{"a": "0", "b": "1"}]


def test_a_column_given_by_its_position_is_read_beside_class_names(tmp_path):
    data = write(tmp_path, ["a.jpg", "b.jpg"], train_txt="a.jpg 0\nb.jpg 1\n", synsets_txt="cat\ndog\n")
    assert labels(data) == {"a": "cat", "b": "dog"}
    assert labels(data, Layout(label_column="2")) == {"a": "0", "b": "1"}


def test_an_export_of_a_few_images_does_not_replace_the_class_folders_unasked(tmp_path):
    truth = {f"{name}{number}": name for name in ("cat", "dog") for number in range(5)}
    tasks = [("/data/local-files/?d=cat/cat0.jpg", [answer("sharp")])]
    tasks.append(("/data/local-files/?d=dog/dog0.jpg", [answer("blurred")]))
    data = write(
        tmp_path, [f"{name}/{stem}.jpg" for stem, name in truth.items()], review_json=studio_json(tasks)
    )
    assert readings(data) == [{"cat0": "sharp", "dog0": "blurred"}, truth]


@pytest.mark.parametrize("prefix", ["", "/elsewhere/"])
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_files_of_one_name_are_not_compared_in_pairs(tmp_path, monkeypatch, prefix, suffix):
    truth = {f"clip{number}/frames/first": "ab"[number % 2] + "x" for number in range(60)}
    rows = "".join(f"{prefix}{stem}{suffix},{label}\n" for stem, label in truth.items())
    data = write(tmp_path, [f"{stem}.jpg" for stem in truth], table_csv=f"path,label\n{rows}")
    compared, best = [], finder._best
    monkeypatch.setattr(
        finder, "_best", lambda files, *rest: compared.append(len(files)) or best(files, *rest)
    )
    (images,) = open_dataset(data, Layout(labels="table.csv")).splits.values()
    assert {n[:-4]: images.classes[k] for n, k in zip(images.names, images.labels, strict=True)} == truth
    assert sum(compared) == len(truth)
