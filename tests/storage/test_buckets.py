"""Against a local stand-in that counts requests and fails as gcsfs does."""

import collections
import pickle
import shutil
import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import fsspec.config
import numpy as np
import pytest
from gcsfs.retry import HttpError, validate_response

from fsljax.config import Config
from fsljax.core import storage
from fsljax.core.errors import DamagedFile, StorageError, UserError
from fsljax.core.storage import files, leases
from fsljax.data.sources import packed
from fsljax.runs import Run, lock
from tests.bucket import Bucket

DATA = {"path": "scenes", "splits": {}}


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    return Bucket(tmp_path / "bucket", monkeypatch)


def outage(method, path):
    return HttpError({"code": 503, "message": "Backend unavailable"})


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("status", [400, 401, 403, 429, 502, 503])
def test_no_failure_passes_for_absence_or_damage(bucket, status):
    run, file = Run(bucket.root / "run"), bucket.root / "file.npz"
    storage.write_arrays(file, "boxes", {}, boxes=np.ones(3))
    content = b'{"error": {"code": %d, "message": "invalid\\nrequest"}}' % status
    bucket.fail = lambda method, path: validate_response(status, content, path)  # gcsfs's own errors.
    for attempt in (
        lambda: storage.exists(file),
        lambda: storage.is_dir(file),
        lambda: storage.entries(bucket.root),
        lambda: storage.read_json(file),
        lambda: storage.read_arrays(file, "boxes"),
        lambda: storage.write_json(file, {}),
        lambda: storage.remove(file),
        lambda: storage.local_copy(file),
        lambda: storage.check_replaceable(file, "boxes"),
        lambda: run.bank(None),
        lambda: run.check_config(Config()),
        lambda: run.check_data(DATA),
        run.exists,
    ):
        with pytest.raises(StorageError, match=f"^Cannot .*{bucket.root}.*\\.$"):
            attempt()


def test_our_own_bugs_are_not_called_storage_errors():
    with pytest.raises(KeyError), storage.translated("read", "file"):
        raise KeyError


@pytest.mark.parametrize("where", ["bucket", "disk"])
def test_look_ups_agree_on_a_disk_and_in_a_bucket(bucket, tmp_path, where):
    root = tmp_path / where / "top"
    for name in "b", "a", "sub/c":
        storage.write_bytes(root / name, b"content")
    assert storage.entries(root) == (["sub"], ["a", "b"])
    assert storage.entries(root / "a") == storage.entries(root / "none") == ([], [])
    assert storage.is_dir(root / "sub") and not storage.is_dir(root / "a")
    assert storage.read_bytes(root / "a", 4) == b"cont"
    for _ in range(2):
        storage.remove(root / "a")
    assert storage.exists(root / "b") and not storage.exists(root / "a")
    assert bool(bucket.requests) == (where == "bucket")


def test_listings_are_not_cached_and_fsspecs_settings_are_left_alone(tmp_path):
    before = dict(fsspec.config.conf)
    client = files._bucket(storage.locate(tmp_path))
    client.dircache["folder"] = ["stale"]
    assert "folder" not in client.dircache and fsspec.config.conf == before


def test_an_unfinished_file_is_never_uploaded(bucket):
    with pytest.raises(KeyError), storage.writing(bucket.root / "file") as stream:
        stream.write(bytes(100_000))
        raise KeyError
    assert not bucket.requests


def test_a_run_is_never_written_over_whichever_request_fails(bucket, monkeypatch):
    run = Run(bucket.root / "run")
    monkeypatch.setattr(leases, "time", types.SimpleNamespace(sleep=lambda seconds: None))
    with run.claimed(Config(), DATA):
        pass
    before, count = storage.read_bytes(run.folder / "config.json"), len(bucket.requests)
    for failing in range(1, count):
        bucket.requests.clear()
        bucket.fail = lambda *_, at=failing: OSError("Forbidden") if len(bucket.requests) == at else None
        with pytest.raises(UserError, match=r"Forbidden|another config"), run.claimed(Config(seed=1), DATA):
            pass
        assert (run.folder / "config.json").read_bytes() == before


def records(bucket):
    return packed.read(storage.locate(bucket.root / "pack")).splits["all"].records


def test_each_shard_is_fetched_once_for_all_workers_and_epochs(bucket, pack):
    expected, pickled = pack(bucket.root / "pack"), pickle.dumps(records(bucket))
    bucket.requests.clear()
    bucket.fail = lambda *_: time.sleep(0.02)

    def worker(seed):
        own = pickle.loads(pickled)
        return all(own[i] == expected[i] for i in np.random.default_rng(seed).permutation(36) % 12)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(worker, range(6)))
    shards = list(bucket.root.glob("pack/*.array_record"))
    assert 1 < len(shards) < 12
    assert collections.Counter(bucket.requests) == {("get_file", str(shard)): 1 for shard in shards}


def test_a_lost_connection_is_not_damage_and_a_damaged_copy_is_fetched_again(bucket, pack):
    expected, shards = pack(bucket.root / "pack"), records(bucket)
    bucket.fail = outage
    with pytest.raises(StorageError, match=r"Cannot fetch .*all-00000.*Backend unavailable"):
        shards[0]
    bucket.fail = lambda *_: None
    assert shards[0] == expected[0]
    (copy,) = bucket.root.parent.glob("bucket-cache/fsljax/*/*.array_record")
    copy.write_bytes(copy.read_bytes().replace(b"PNG", b"PNF"))
    shards = pickle.loads(pickle.dumps(shards))
    with pytest.raises(DamagedFile, match="all-00000"):
        shards[0]
    assert shards[0] == expected[0]


def test_a_new_pack_or_file_under_an_old_name_is_fetched_anew(bucket, pack):
    for seed in range(2):
        assert pack(bucket.root / "pack", seed) == list(records(bucket))
        shutil.rmtree(bucket.root / "pack")
        storage.write_bytes(bucket.root / "file", content := bytes(seed + 1))
        assert storage.local_copy(bucket.root / "file").read_bytes() == content


def test_a_lease_outlasts_an_outage(bucket, caplog):
    folder = storage.locate(bucket.root)
    with lock.lease(folder, 0.01):
        bucket.fail, count = outage, len(bucket.requests)
        until(lambda: len(bucket.requests) > count + 5)
        seen, bucket.fail = (folder / ".lease").read_text(), lambda *_: None
        until(lambda: (folder / ".lease").read_text() not in (seen, ""))
        bucket.fail = outage  # Nor does a failed release fail the run.
    assert caplog.text.count("Trying again") in (1, 2)


def test_a_run_whose_lease_was_taken_stops_and_leaves_it(bucket, request):
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a detached run.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    folder, other = storage.locate(bucket.root), b"another run"

    def overtake(method, path):
        if threading.current_thread() is not threading.main_thread():
            (folder / ".lease").write_bytes(other)

    bucket.fail = overtake
    with pytest.raises(UserError, match="Another run"), lock.lease(folder, 0.05):
        until(lambda: False)
    assert (folder / ".lease").read_bytes() == other


def test_a_folder_on_a_disk_has_one_holder_at_a_time(tmp_path):
    folder = storage.locate(tmp_path / "new")
    for _ in range(2):
        with lock.exclusive(folder), pytest.raises(UserError, match="Another run"), lock.exclusive(folder):
            pass
