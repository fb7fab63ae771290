import os
import signal
import subprocess
import sys
import types

import joblib
import numpy as np
import pytest

from fsljax.core import resources, sharding
from fsljax.data.workers import affordable_workers

GB = 2**30
IMAGES = types.SimpleNamespace(sizes=[(8, 8)], records=[np.zeros((8, 8, 3), np.uint8)])


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """64 cores and 256 GB, and whichever control groups the test writes."""

    def write(groups, limits):
        files = {"proc/self/cgroup": groups} | {
            f"sys/fs/cgroup/{name}": text for name, text in limits.items()
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": GB, "SC_PHYS_PAGES": 256}.get)
    monkeypatch.setattr(sharding, "on_accelerator", lambda: True)
    return write


@pytest.mark.parametrize(
    ("groups", "limits", "expected"),
    [
        ("0::/", {"memory.max": 8 * GB}, 8),
        ("0::/", {"memory.max": "max"}, 256),
        ("0::/job/step", {"job/memory.max": 6 * GB, "job/step/memory.max": "max", "other/memory.max": GB}, 6),
        ("5:cpu,cpuacct:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 4 * GB}, 4),
        ("4:memory:/a:b\n0::/", {"memory/a:b/memory.limit_in_bytes": 2**63 - 4096}, 256),
    ],
)
def test_memory_is_the_least_that_any_control_group_allows(machine, groups, limits, expected):
    machine(groups, limits)
    assert resources.memory() == expected * GB


def test_workers_fit_the_container_even_when_their_number_is_named(machine, monkeypatch, caplog):
    assert [affordable_workers(IMAGES, wanted) for wanted in (-1, 0, 48)] == [32, 0, 48]
    machine("0::/", {"memory.max": 7 * GB})
    assert [affordable_workers(IMAGES, wanted) for wanted in (-1, 8)] == [
        3,
        8,
    ] and not caplog.text
    assert affordable_workers(IMAGES, 48) == 9 and "9 input workers, not 48" in caplog.text
    monkeypatch.setattr(joblib, "cpu_count", lambda: 4)
    assert [affordable_workers(IMAGES, wanted) for wanted in (-1, 48)] == [2, 4]


PARENT = """
import multiprocessing, os, shutil, signal, time, types
import grain, numpy as np
from fsljax.data.workers import prefetched

shutil.disk_usage = lambda folder: types.SimpleNamespace(free=50_000)
rows = grain.MapDataset.range(99).map(lambda n: np.full(10_000, n, np.uint8))
with prefetched(rows, workers=1) as stream:
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda *_: None)
    while not multiprocessing.active_children():
        time.sleep(0.01)
    for n in range(20):
        if n in (0, 5):  # While the worker starts, and while it works.
            for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
                os.killpg(0, number)
        batch = next(stream)
        assert (batch == n).all() and type(batch) is np.ndarray, "It came through shared memory."
    print("served", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_worker_needs_no_shared_memory_outlives_signals_and_ends_with_its_parent():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    parent = subprocess.Popen([sys.executable, "-c", PARENT], start_new_session=True, **pipes)
    try:
        output, errors = parent.communicate(
            timeout=200
        )  # The worker holds these pipes for as long as it lives.
    except subprocess.TimeoutExpired:
        os.killpg(parent.pid, signal.SIGKILL)
        raise
    assert (output, parent.returncode) == ("served\n", -signal.SIGKILL), errors
    assert "Traceback" not in errors and "resource_tracker" not in errors
