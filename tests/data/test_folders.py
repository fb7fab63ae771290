import pytest

from fsljax.core.errors import UserError
from fsljax.data.sources import open_dataset
from fsljax.data.sources.folders import list_images


def make(root, *paths):
    """Listing reads no image, so empty files will do."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).mkdir() if path.endswith("/") else (root / path).touch()
    return str(root)


def contents(data):
    return {
        split: {name: images.classes[label] for name, label in zip(images.names, images.labels, strict=True)}
        for split, images in open_dataset(data).splits.items()
    }


def test_litter_is_skipped_silently_and_any_name_is_kept(tmp_path, caplog):
    real = {"猫/写真 1.JPG": "猫", "red fox/a.b.WebP": "red fox", "train/1.png": "train"}
    litter = [".DS_Store", "猫/._1.JPG", "猫/Thumbs.db", "__MACOSX/猫/1.jpg", "猫/.ipynb_checkpoints/1.jpg"]
    assert contents(make(tmp_path, *real, *litter, "README.md", "猫/notes.txt")) == {"all": real}
    assert not caplog.text


@pytest.mark.parametrize(
    "names", ["train val test", "Base Validation NOVEL", "meta-train meta-val meta-test"]
)
def test_names_of_splits(tmp_path, names):
    paths = [f"{name}/{label}/1.jpg" for name, label in zip(names.split(), "abc", strict=True)]
    expected = {"train": {paths[0]: "a"}, "val": {paths[1]: "b"}, "test": {paths[2]: "c"}}
    assert contents(make(tmp_path, *paths)) == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"Greek/c1/1.png": "Greek/c1", "Greek/c2/1.png": "Greek/c2", "Latin/c1/1.png": "Latin/c1"},
        {"cat/1.png": "cat", "cat/more/2.png": "cat", "dog/2019/1.png": "dog", "dog/2020/1.png": "dog"},
        {"n01/images/1.png": "n01", "n02/images/1.png": "n02"},
        {"cat/1.png": "cat"},
    ],
)
def test_nested_folders(tmp_path, expected):
    assert contents(make(tmp_path, *expected)) == {"all": expected}


def test_an_archives_outer_folder_is_looked_through(tmp_path):
    data = make(tmp_path, "pets/cat/1.jpg", "pets/dog/1.jpg", "__MACOSX/pets/")
    assert contents(data) == {"all": {"cat/1.jpg": "cat", "dog/1.jpg": "dog"}}
    make(tmp_path, "boxes.csv")  # Its paths start here.
    assert contents(data) == {"all": {"pets/cat/1.jpg": "cat", "pets/dog/1.jpg": "dog"}}


def test_links_are_followed_but_not_round_loops(tmp_path):
    make(tmp_path, "set/cat/1.jpg", "elsewhere/dog/1.jpg")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere/dog")
    (tmp_path / "set/cat/2.jpg").symlink_to("1.jpg")
    for name, target in {"self": ".", "root": "..", "above": "../..", "knot": "knot"}.items():
        (tmp_path / "set/cat" / name).symlink_to(target)
    assert list(contents(str(tmp_path / "set"))["all"]) == ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg"]


@pytest.mark.parametrize("left_out", ["train/owl/", "train/loose.jpg", "train/cat/raw.CR2", "extra/", "val/"])
def test_what_is_left_out_is_named(tmp_path, caplog, left_out):
    data = make(tmp_path, "train/cat/1.jpg", "train/dog/1.jpg", left_out)
    assert contents(data) == {"train": {"train/cat/1.jpg": "cat", "train/dog/1.jpg": "dog"}}
    assert f": {left_out.rstrip('/')}." in caplog.text


@pytest.mark.parametrize(
    ("paths", "given", "message"),
    [
        ([], "missing", "no folder .*missing"),
        ([], ".", "no images"),
        (["cat/", "dog/"], ".", "no images"),
        (["1.jpg"], ".", "no class folders"),
        (["train/1.jpg", "test/1.jpg"], ".", "no class folders"),
        (["val/a/1.jpg", "validation/b/1.jpg"], ".", "both val and validation"),
        (["photos.zip"], "photos.zip", "is a file"),
    ],
)
def test_mistakes_are_named(tmp_path, paths, given, message):
    make(tmp_path, *paths)
    with pytest.raises(UserError, match=message):
        open_dataset(str(tmp_path / given))


def test_list_images_keeps_the_path_as_given(tmp_path, monkeypatch):
    make(tmp_path, "q/b.jpg", "q/a.PNG", "q/deep/er/c.jpg", "q/._a.PNG", "q/notes.txt")
    monkeypatch.chdir(tmp_path)
    assert list_images("q") == ["q/a.PNG", "q/b.jpg", "q/deep/er/c.jpg"]


def test_the_boxes_in_an_unpacked_archive_are_no_table_of_labels(tmp_path, caplog):
    files = [f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(3)]
    root = make(tmp_path, *(f"pets/{file}" for file in files))
    rows = [f"{file},{n % 2},{n % 3},9,9" for n, file in enumerate(files)]
    (tmp_path / "pets" / "boxes.csv").write_text("\n".join(["path,x0,y0,x1,y1", *rows]))
    assert open_dataset(root).splits["all"].classes == ["cat", "dog"] and "boxes.csv" not in caplog.text
