import collections
import os
import pickle

import numpy as np
import pytest

from fsljax.core.errors import UserError
from fsljax.data.pickles import load_pickle


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_containers_load(tmp_path, protocol):
    content = {
        "data": np.arange(256, dtype=np.uint8).reshape(16, 16),
        "fortran": np.asfortranarray(np.eye(3)[:2]),
        "names": np.array(["café", None], dtype=object),
        "class_dict": collections.defaultdict(list, cat=[np.int64(3)]),
        "others": collections.OrderedDict(a={1}, b=(b"", b"\xff", 1.5)),
    }
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(load_pickle(tmp_path / "a.pkl"), content)


def test_python_2_with_numpy_1_loads(tmp_path):
    (tmp_path / "a.pkl").write_bytes(
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x03\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x03\x00\x80\xfftb."
    )
    assert load_pickle(tmp_path / "a.pkl").tolist() == [0, 128, 255]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"data": np.array([x], dtype=object)}])
def test_anything_else_is_refused_and_not_run(tmp_path, wrap):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(wrap(MakesFolder())))
    with pytest.raises(UserError, match=r"Refusing to load .*a\.pkl.*mkdir"):
        load_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"not a pickle", pickle.dumps(np.zeros(100))[:300]])
def test_damaged_files_are_named(tmp_path, content):
    (tmp_path / "a.pkl").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.pkl is damaged"):
        load_pickle(tmp_path / "a.pkl")
