import os
import resource
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fsljax.core import storage
from fsljax.core.errors import InUse, StorageError, UserError
from fsljax.data.check import check
from fsljax.data.sources import open_dataset, packed
from tests.bucket import Bucket


@pytest.mark.parametrize("max_side", [None, 4])
def test_deep_frames_keep_one_scale_over_all_splits(tmp_path, max_side):
    for name, value in {"train/a": 4095, "train/b": 2048, "test/c": 1000, "test/d": 500}.items():
        (folder := tmp_path / "frames" / name).mkdir(parents=True)
        for index in range(2):
            Image.fromarray(np.full((8, 8), value - index, np.uint16)).save(folder / f"{index}.png")
    packed.pack(open_dataset(str(tmp_path / "frames")), tmp_path / "pack", max_side=max_side)
    images = open_dataset(str(tmp_path / "pack")).splits["test"]
    shown = [np.asarray(images.open(index)).mean() for index in (0, 2)]
    np.testing.assert_allclose(shown, np.array([1000, 500]) * 255 / 4095, atol=1.5)


@pytest.fixture
def dataset(make_folders, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "SHARD_BYTES", 4000)
    return open_dataset(str(make_folders(tmp_path / "images", {"a": 6, "b": 6})))


def after_each_shard(monkeypatch, action):
    write = packed._write_shard

    def write_and_act(*arguments):
        count = write(*arguments)
        action()
        return count

    monkeypatch.setattr(packed, "_write_shard", write_and_act)


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_a_second_command_cannot_pack_into_the_same_folder(dataset, tmp_path, monkeypatch, where):
    Bucket(tmp_path / "bucket", monkeypatch)
    out, refusals = tmp_path / where / "pack", []
    with ThreadPoolExecutor(1) as other:
        after_each_shard(
            monkeypatch, lambda: refusals.append(other.submit(packed.pack, dataset, out).exception(20))
        )
        packed.pack(dataset, out)
    assert {type(refusal) for refusal in refusals} == {InUse} and not check(str(out)).errors
    assert [name for name in os.listdir(out) if not name.endswith(".array_record")] == [packed.INDEX]


def test_after_a_kill_the_advice_to_pack_again_works(dataset, tmp_path, monkeypatch):
    killed = tmp_path / "killed"
    with monkeypatch.context() as patch:
        after_each_shard(patch, lambda: shutil.copytree(tmp_path / "whole", killed, dirs_exist_ok=True))
        packed.pack(dataset, tmp_path / "whole")
    for name in "all-00099.array_record", f".{'0' * 32}.partial":
        (killed / name).touch()
    assert "pack it again" in check(str(killed)).errors[0]
    packed.pack(dataset, killed)
    assert sorted(os.listdir(killed)) == sorted(os.listdir(tmp_path / "whole"))
    assert not check(str(killed)).errors


def test_shards_that_may_be_another_programs_are_never_replaced(dataset, tmp_path):
    storage.write_bytes(theirs := tmp_path / "out" / "all-00000.array_record", b"theirs")
    assert "Remove the folder" in check(str(theirs.parent)).errors[0]
    with pytest.raises(UserError, match="already exists"):
        packed.pack(dataset, theirs.parent)
    assert theirs.read_bytes() == b"theirs"


def test_an_interrupted_pack_leaves_nothing(dataset, tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    after_each_shard(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        packed.pack(dataset, tmp_path / "out")
    assert os.listdir(tmp_path) == ["images"]


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_the_place_that_is_full_is_the_one_that_is_named(dataset, tmp_path, monkeypatch, where):
    Bucket(tmp_path / "bucket", monkeypatch)
    out = tmp_path / where / "pack"
    named = f"Cannot write {out}" if where == "disk" else f"temporary folder {tempfile.gettempdir()} is full"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for attempt in lambda: packed.pack(dataset, out), lambda: storage.write_bytes(out / "file", bytes(2000)):
        with pytest.raises(StorageError, match=named):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                attempt()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
