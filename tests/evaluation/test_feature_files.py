import collections
import json
import os
import pickle

import h5py
import numpy as np
import pytest

from fsljax import cli
from fsljax.core.errors import UserError
from fsljax.features import Features, load_features, save_features

LABELS = np.repeat([83, 80, 99], 6)
VECTORS = np.random.default_rng(0).random((18, 5), np.float32)


@pytest.fixture
def files(tmp_path):
    by_label = collections.defaultdict(list)
    for label, vector in zip(LABELS, VECTORS, strict=True):
        by_label[int(label)].append(vector)
    (tmp_path / "novel.plk").write_bytes(pickle.dumps(by_label))
    (tmp_path / "pair.PKL").write_bytes(pickle.dumps((VECTORS, LABELS.tolist())))
    np.savez(tmp_path / "plain.npz", vectors=VECTORS, labels=LABELS)
    with h5py.File(tmp_path / "novel.hdf5", "w") as file:
        file["all_feats"], file["all_labels"] = np.pad(VECTORS, ((0, 4), (0, 0))), np.pad(LABELS, (0, 4))
        file["count"] = [18]
    save_features(
        Features.of(VECTORS[:, None], np.repeat(range(3), 6), ["83", "80", "99"]), tmp_path / "ours.npz"
    )
    return sorted(map(str, tmp_path.iterdir()))


def test_every_form_gives_the_same_features(files):
    for features in map(load_features, files):
        np.testing.assert_array_equal(features.vectors[:, 0], VECTORS)
        assert [int(features.classes[label]) for label in features.labels] == list(LABELS)


def test_one_bank_and_many_targets_make_one_table(files, tmp_path, capsys):
    flags = (
        f"--method head@reference,tcpr@reference --way 2 --shot 1 --queries 3 --episodes 8 --base {files[0]}"
    )
    assert cli.main(["evaluate", *files[1:3], *flags.split(), "--json", str(tmp_path / "r.json")]) == 0
    rows = json.loads((tmp_path / "r.json").read_text())["results"]
    assert [row["data"] for row in rows] == ["novel.plk"] * 2 + ["ours.npz"] * 2
    assert rows[1]["accuracy"] == rows[3]["accuracy"] and rows[1]["params"]["transform"]["k"] == 5
    assert capsys.readouterr().out.count("tcpr@reference") == 2
    assert cli.main(["evaluate", files[1], "--method", "soc"]) == 1


def test_a_pickle_with_code_is_refused_unrun(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "bad.plk").write_bytes(pickle.dumps({0: [Trap()]}))
    with pytest.raises(UserError, match="mkdir"):
        load_features(tmp_path / "bad.plk")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [{0: [np.ones(3)], 1: [np.ones(4)]}, {}, [1, 2, 3], (VECTORS, [0, 1]), 7])
def test_a_pickle_of_another_shape_is_named(tmp_path, content):
    (tmp_path / "odd.plk").write_bytes(pickle.dumps(content))
    with pytest.raises(UserError, match=r"odd\.plk"):
        load_features(tmp_path / "odd.plk")


def test_labels_from_a_pandas_column_get_advice_that_works(tmp_path):
    labels = LABELS.astype(str).astype(object)
    np.savez(file := tmp_path / "own.npz", features=VECTORS, labels=labels)
    with pytest.raises(UserError, match=r"holds Python objects.*astype\(str\)"):
        load_features(file)
    np.savez(file, features=VECTORS, labels=labels.astype(str))
    assert load_features(file).classes == ["83", "80", "99"]


def test_a_count_for_each_class_cuts_no_rows(tmp_path):
    np.savez(file := tmp_path / "own.npz", features=VECTORS, labels=LABELS, count=[6, 6, 6])
    assert len(load_features(file).labels) == 18
