import json
import struct
import threading
import time

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from fsljax.core import storage
from fsljax.core.errors import DamagedFile
from fsljax.training import logs
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog, read_metrics
from tests.bucket import Bucket


def write(run, steps, stage="train"):
    log = MetricsLog(storage.locate(run))
    log.begin(stage, steps[0] - 1)
    for step in steps:
        log.write(step, {"loss": 1 / step})
        log.flush()
    return log


def logged(run):
    return [(line["stage"], line["step"]) for line in read_metrics(storage.locate(run))]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_REST_SECONDS", 0.05)
    return Bucket(tmp_path / "bucket", monkeypatch)


def test_resuming_drops_the_stages_later_lines(tmp_path):
    write(tmp_path, [1, 2, 3], "pretrain").close()
    write(tmp_path, [1, 2, 3]).close()
    write(tmp_path, [2]).close()
    assert logged(tmp_path) == [("pretrain", 1), ("pretrain", 2), ("pretrain", 3), ("train", 1), ("train", 2)]


def test_events_are_framed_as_tensorboardx_frames_them(tmp_path):
    write(tmp_path, [4]).close()
    (file,) = (tmp_path / "tensorboard" / "train").glob("events.out.tfevents.*")
    rest, events, writer = file.read_bytes(), [], RecordWriter(str(tmp_path / "theirs"))
    while rest:
        (size,) = struct.unpack("<Q", rest[:8])
        events.append(Event.FromString(rest[12 : 12 + size]))
        writer.write(rest[12 : 12 + size])
        rest = rest[16 + size :]
    writer.close()
    assert (tmp_path / "theirs").read_bytes() == file.read_bytes()
    assert (events[2].step, events[2].summary.value[0].tag, events[2].summary.value[0].simple_value) == (
        4,
        "loss",
        0.25,
    )


def test_a_local_file_that_cannot_be_written_catches_up(tmp_path, caplog):
    log = write(tmp_path, [1])
    (tmp_path / "metrics.jsonl").unlink()
    (tmp_path / "metrics.jsonl").mkdir()
    for step in 2, 3:
        log.write(step, {"loss": 0.5})
    (tmp_path / "metrics.jsonl").rmdir()
    log.close()
    assert logged(tmp_path) == [("train", step) for step in (1, 2, 3)]
    assert caplog.text.count("could not be written") == 1


def test_uploads_are_whole_and_spaced(bucket):
    times = []
    bucket.fail = lambda method, path: (
        times.append(time.monotonic()) if (method, path[-5:]) == ("put_file", "jsonl") else None
    )
    log = write(bucket.root, [1])
    for step in range(2, 40):
        log.write(step, {"loss": 0.5})
        log.flush()
        time.sleep(0.005)
    log.close()
    assert len(logged(bucket.root)) == 39 and np.diff(times).min() >= 0.05


@pytest.mark.parametrize("failing", ["put_file", "info", "cat_file"])
def test_a_failed_request_loses_no_line(bucket, failing):
    write(bucket.root, [1]).close()
    failed = threading.Event()
    bucket.fail = lambda method, path: failed.set() or RuntimeError("503") if method == failing else None
    log = write(bucket.root, range(2, 30))
    assert failed.wait(30)
    bucket.fail = lambda method, path: None
    log.close()
    assert logged(bucket.root) == [("train", step) for step in range(1, 30)]


def test_an_upload_that_hangs_holds_nothing_up(bucket, monkeypatch, caplog):
    monkeypatch.setattr(logs, "_CLOSING_SECONDS", 0.01)
    release = threading.Event()
    bucket.fail = lambda method, path: release.wait() and OSError("Timed out")
    log = write(bucket.root, range(1, 30))
    log.close()
    assert "lacks its last figures" in caplog.text
    release.set()
    log._uploader.join()


def test_no_damage_gives_other_figures(tmp_path):
    write(tmp_path, [1, 2]).close()
    run, file = storage.locate(tmp_path), tmp_path / "metrics.jsonl"
    whole, expected = file.read_bytes(), read_metrics(run)
    first, rest = whole.split(b"\n", 1)
    versions = [
        whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]
        for at in range(len(whole))
        for bit in (at % 8, (at + 3) % 8)
    ]
    versions += [whole[:at] + bytes(len(whole) - at) for at in range(len(whole))]
    for lost in (keys := json.loads(first)):
        versions.append(json.dumps({k: v for k, v in keys.items() if k != lost}).encode() + b"\n" + rest)
    for version in versions:
        file.write_bytes(version)
        try:
            assert read_metrics(run) == expected
        except DamagedFile as error:
            assert "metrics.jsonl is damaged at line" in str(error)


def test_training_goes_on_past_a_damaged_line_and_says_so(tmp_path, caplog):
    write(tmp_path, [1, 2]).close()
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(file.read_bytes().replace(b"1.0", b"3.0") + b'{"format": 2, "sta')
    write(tmp_path, [3]).close()
    assert logged(tmp_path) == [("train", 2), ("train", 3)] and "dropping line 1." in caplog.text


def test_the_rate_counts_saving_but_not_validation(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    clock = Clock()
    for what, seconds in {"input": 1, "copy": 1, "write": 2, "validation": 50}.items():
        with clock.timing(what):
            now[0] += seconds
    assert clock.lap(steps=2, batch_size=10) == {"images_per_second": 5, "input_wait": 0.25}
