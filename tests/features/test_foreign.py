import collections
import os

import numpy as np
import pytest

from fsljax.core.errors import UserError
from fsljax.features import load_features
from fsljax.features.files import is_feature_file

# Quarters are exact in every floating-point type.
VECTORS = np.random.default_rng(0).integers(-8, 8, (6, 4)).astype(np.float32) / 4
NUMBERS = np.array([7, 7, 7, 2, 2, 2])
NAMES = ["y"] * 3 + ["x"] * 3


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def parquet(tmp_path):
    pyarrow, module = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def write(name="test.parquet.gzip", **columns):
        module.write_table(pyarrow.table(columns), tmp_path / name, compression="gzip", row_group_size=4)
        return str(tmp_path / name)

    return write


def check(file, classes):
    features = load_features(file)
    assert is_feature_file(str(file)) and features.classes == classes
    np.testing.assert_array_equal(features.vectors, VECTORS[:, None])
    np.testing.assert_array_equal(features.labels, [0, 0, 0, 1, 1, 1])


def test_parquet_is_read_as_easyfsl_and_others_write_it(parquet):
    import pyarrow

    check(parquet(embedding=list(VECTORS), class_name=NAMES), ["y", "x"])
    check(parquet(label=NUMBERS, embedding=list(VECTORS), class_name=NAMES, count=NUMBERS), ["y", "x"])
    fixed = pyarrow.FixedSizeListArray.from_arrays(VECTORS.astype(np.float16).ravel(), 4)
    check(parquet("a.PARQUET", Features=fixed, label=pyarrow.array(NAMES).dictionary_encode()), ["y", "x"])
    check(parquet("b.parquet", embedding=VECTORS[:, None].tolist(), label=NUMBERS), ["7", "2"])


def test_parquet_with_images_is_a_data_set(parquet):
    images = [{"bytes": b"image", "path": "a.png"}] * 6
    assert not is_feature_file(parquet("a.parquet", image=images, label=NUMBERS, embedding=list(VECTORS)))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"embedding": [[1.0, 2.0, 3.0], [4.0]], "label": [0, 1]}, "differ in their sizes"),
        ({"embedding": [[1.0], None], "label": [0, 1]}, "are missing"),
        ({"embedding": [[1.0], [None]], "label": [0, 1]}, "NaN"),
        ({"embedding": [[1.0], [2.0]], "label": ["a", None]}, "lacks a label"),
        ({"embedding": [[1.0], [2.0]], "label": [0, None]}, "NaN as the label"),
        ({"embedding": [[1.0], [2.0]], "label": [0, 1], "class_name": ["a", "a"]}, "labels are ambiguous"),
        ({"path": ["a", "b"], "label": [0, 1]}, "entries path, label: its features are missing"),
    ],
)
def test_an_unusable_parquet_file_is_refused_with_its_cause(columns, message, parquet):
    with pytest.raises(UserError, match=message):
        load_features(parquet(**columns))


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_are_read_from_a_dict_a_pair_or_a_dict_by_class(zipped, torch, tmp_path):
    vectors, numbers = torch.tensor(VECTORS), torch.tensor(NUMBERS)
    numbered = [
        {"features": vectors.requires_grad_(), "labels": numbers, "model": "resnet"},
        {"x": vectors.bfloat16(), "y": NUMBERS},
        {"embeddings": list(vectors), "targets": list(numbers)},
        (vectors.T.contiguous().T, numbers[:, None]),
        [numbers, vectors[:, :, None, None].half()],
        collections.defaultdict(list, {np.int64(7): list(vectors[:3]), np.int64(2): list(vectors[3:])}),
    ]
    named = [{"y": vectors[:3], "x": vectors[3:]}, (vectors, NAMES), {"feats": VECTORS, "labels": NAMES}]
    for classes, contents in (["7", "2"], numbered), (["y", "x"], named):
        for content in contents:
            torch.save(content, tmp_path / "test.pt", _use_new_zipfile_serialization=zipped)
            check(tmp_path / "test.pt", classes)


def test_other_tensors_are_refused_and_pickled_code_is_not_run(torch, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content, message in [
        (torch.nn.Linear(3, 3).state_dict(), "give it as the --backbone"),
        (torch.ones(2, 4), "holds neither"),
        ({"features": torch.ones(6, 4)}, "labels are missing"),
        ((torch.ones(6, 4), torch.ones(5)), "one label for each image"),
        ((torch.ones(6, 8, 8, dtype=torch.uint8), torch.ones(6)), "look like images"),
        ({"features": MakesAFolder(), "labels": [0]}, "needs numeric features"),
    ]:
        torch.save(content, tmp_path / "odd.pth")
        with pytest.raises(UserError, match=message):
            load_features(tmp_path / "odd.pth")
    assert not (tmp_path / "ran").exists()
