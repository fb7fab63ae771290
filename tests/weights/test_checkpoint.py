"""Checkpoints of a made-up state, on storage that fails and in files that are damaged."""

import json
import os
import shutil
import subprocess
import sys
import threading
import warnings

import jax
import numpy as np
import pytest
import tensorstore
from orbax.checkpoint import v1 as orbax

from fsljax.core import sharding, storage
from fsljax.core.errors import DamagedFile, StorageError, UserError
from fsljax.weights import checkpoint, checkpoint_items
from fsljax.weights.checkpoint import Checkpoints, Progress
from tests.bucket import Bucket


def state(step):
    rng = np.random.default_rng(step)
    kernel, momentum = rng.normal(size=(2, 16, 16)).astype(np.float32)
    return {
        "params": {"backbone": {"kernel": kernel}},
        "optimizer": {"trace": momentum, "count": np.array(step, np.int32)},
    }


def progress(step, kept=None):
    return Progress({"name": "conv4"}, {"data": "abc"}, 100, step, kept or step, 57.5)


def save(checkpoints, step, before=None, kept=None):
    with checkpoints:
        checkpoints.start_saving(state(step), progress(step, kept), progress(before or step, kept))


def resume(checkpoints):
    """The step, having checked that what comes back is exactly what was saved at it."""
    found, restored = checkpoints.newest(
        lambda at: (checkpoints.progress(at), checkpoints.restore(at, state(0)))
    )
    assert found == progress(found.step)
    jax.tree.map(np.testing.assert_array_equal, restored, state(found.step))
    return found.step


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    checkpoints = Checkpoints(storage.locate(tmp_path_factory.mktemp("stage") / "50% of #1?"))
    save(checkpoints, 10)
    save(checkpoints, 20, before=10)
    return checkpoints.folder


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_RETRY_SECONDS", (0, 0))
    return Bucket(tmp_path / "bucket", monkeypatch)


@pytest.fixture
def stored(saved, bucket):
    return Checkpoints(storage.locate(shutil.copytree(saved, bucket.root / "train")))


def test_the_best_and_the_last_two_are_kept(stored):
    for step in 30, 40, 50:
        save(stored, step, before=step - 10, kept=20)
    assert stored.steps() == [50, 40, 20]
    (stored.folder / "50" / "commit_success.txt").unlink()
    assert stored.steps() == [40, 20]


@pytest.mark.parametrize("failing", ["ls", "info"])
def test_a_failed_look_up_is_not_an_empty_folder(stored, bucket, failing):
    bucket.fail = lambda method, path: OSError("Forbidden") if method == failing else None
    with pytest.raises(StorageError, match="Forbidden"):
        resume(stored)


def test_a_save_never_removes_a_later_step(stored):
    save(stored, 1)
    assert stored.steps() == [20, 10, 1]


def test_a_skipped_checkpoint_is_not_pruned(stored, caplog):
    shutil.rmtree(stored.folder / "20" / "training")
    assert resume(stored) == 10 and "Going back from step 20" in caplog.text
    save(stored, 30)
    assert stored.steps() == [30, 20]


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError("reset"),
        ValueError("UNAVAILABLE: CURL error"),
        ValueError("PERMISSION_DENIED: 403"),
        ValueError("INVALID_ARGUMENT: x [http_response_code='400']"),
        ValueError("FAILED_PRECONDITION: x [os_error_code='107']"),
    ],
)
def test_only_damage_falls_back(stored, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(tensorstore, "open", fail)
    with pytest.raises(StorageError, match=r"train/20.*Nothing is lost"):
        resume(stored)


def test_progress_that_cannot_be_fetched_is_not_damage(stored, bucket):
    bucket.fail = lambda method, path: OSError("Forbidden") if method == "cat_file" else None
    with pytest.raises(StorageError, match="Forbidden"):
        resume(stored)


@pytest.mark.parametrize(
    ("own", "other", "raised"),
    [(0, 1, StorageError), (1, 0, StorageError), (1, 1, DamagedFile), (1, 2, StorageError)],
)
def test_hosts_fall_back_only_if_all_see_damage(stored, monkeypatch, own, other, raised):
    if own:
        (stored.folder / "20" / "progress" / "data.json").write_text("{")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(checkpoint.multihost_utils, "process_allgather", lambda mine: np.array([mine, other]))
    with pytest.raises(raised):
        stored.progress(20)


def test_a_save_does_not_block_and_prunes_after_it_commits(stored, monkeypatch):
    write, go = checkpoint_items.write, threading.Event()
    monkeypatch.setattr(checkpoint_items, "write", lambda *given: go.wait(30) and write(*given))
    with stored:
        stored.start_saving(state(30), progress(30), progress(20))
        stored.check()
        assert stored.steps() == [20, 10]
        go.set()
    assert stored.steps() == [30, 20] and resume(stored) == 30


def test_a_failed_save_is_tried_again_and_then_reported(stored, monkeypatch):
    write, failures = checkpoint_items.write, [ConnectionResetError("Connection reset")] * 5

    def flaky(*given):
        if failures:
            raise failures.pop()
        write(*given)

    monkeypatch.setattr(checkpoint_items, "write", flaky)
    with pytest.raises(StorageError, match="Connection reset"):
        save(stored, 30)
    assert stored.steps() == [20, 10]
    save(again := Checkpoints(stored.folder), 30)
    assert resume(again) == 30


def test_failing_to_prune_stops_nothing(stored, bucket, caplog):
    bucket.fail = lambda method, path: OSError("Forbidden") if method == "rm_file" else None
    save(stored, 30)
    assert stored.steps() == [30, 20, 10] and "Forbidden" in caplog.text


def test_plain_orbax_reads_a_checkpoint_without_a_warning(saved):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        items = orbax.load_checkpointables(saved / "20")
    np.testing.assert_array_equal(items["backbone"]["kernel"], state(20)["params"]["backbone"]["kernel"])
    assert items["progress"]["kept_step"] == 20


def test_format_1_opens_without_checksums(tmp_path):
    arrays = checkpoint._items(sharding.replicate(state(7)))
    orbax.save_checkpointables(tmp_path / "7", arrays | {"progress": {"format": 1, **vars(progress(7))}})
    assert resume(Checkpoints(storage.locate(tmp_path))) == 7


def test_no_damage_gives_another_answer_or_a_traceback(saved, tmp_path):
    rng, noticed = np.random.default_rng(0), 0
    folder = storage.locate(shutil.copytree(saved, tmp_path / "train"))
    files = sorted(file for file in (tmp_path / "train" / "20").rglob("*") if file.is_file())
    for file in files:
        whole = file.read_bytes()
        at = int(rng.integers(len(whole)))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :]
        versions = [flipped, whole[:at] + bytes(len(whole) - at), None]
        if whole.startswith(b"{"):
            keys = json.loads(whole)
            versions += [json.dumps({k: v for k, v in keys.items() if k != lost}).encode() for lost in keys]
        for version in versions:
            file.unlink() if version is None else file.write_bytes(version)
            checkpoints = Checkpoints(folder)
            try:
                assert checkpoints.latest() == progress(20)
                jax.tree.map(np.testing.assert_array_equal, checkpoints.restore(20, state(0)), state(20))
            except UserError as error:
                noticed += 1
                assert "train/20" in str(error) and "\n" not in str(error)
        file.write_bytes(whole)
    assert noticed > len(files)


def test_an_array_that_orbax_reads_without_complaint_fails_its_checksum(stored):
    shutil.rmtree(stored.folder / "20" / "backbone")
    shutil.copytree(stored.folder / "10" / "backbone", stored.folder / "20" / "backbone")
    with pytest.raises(DamagedFile, match="checksum of kernel"):
        stored.restore(20, state(0))
    assert resume(stored) == 10


ON_A_FULL_DISK = """
import resource, sys, time
import numpy as np
from fsljax.core import storage
from fsljax.core.errors import StorageError
from fsljax.weights.checkpoint import Checkpoints, Progress

arrays = {f"a{n}": np.random.default_rng(n).random(5000) for n in range(12)}
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
try:
    Checkpoints(storage.locate(sys.argv[1])).save({"params": {"backbone": arrays}}, Progress({}, {}, 9, 1, 1))
except StorageError as error:
    print(error)
time.sleep(0.2)
"""


def test_a_full_disk_gives_one_message_and_keeps_no_half_checkpoint(tmp_path):
    ended = subprocess.run([sys.executable, "-c", ON_A_FULL_DISK, tmp_path], capture_output=True, text=True)
    assert ended.stderr == "" and "File too large" in ended.stdout and not os.listdir(tmp_path)
