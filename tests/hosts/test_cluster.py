"""Starting on one of several hosts. `jax.distributed.initialize` is replaced, so nothing is contacted."""

import argparse
import os
import signal
import socket
import threading

import jax
import pytest

from fsljax.cli import interrupt, process
from fsljax.core import cluster, preemption
from fsljax.core.errors import UserError

SRUN = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "4"}


@pytest.fixture
def start(monkeypatch):
    def start(words="", hostname="laptop", mode="train", **env):
        monkeypatch.setattr(socket, "gethostname", lambda: hostname)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        process.add_host_flags(parser := argparse.ArgumentParser())
        process.start(parser.parse_args(words.split(), argparse.Namespace(mode=mode)))

    for name in list(os.environ):
        if name.startswith(
            ("SLURM_", "TPU_WORKER", "TPU_PROCESS", "TPU_HOST", "OMPI_", "MEGASCALE_", "CUDA_VISIBLE")
        ):
            monkeypatch.delenv(name)
    start.joined = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: start.joined.append(options))
    monkeypatch.setattr(process, "keep_freed_memory", lambda: None)
    return start


@pytest.mark.parametrize(
    "signs",
    [
        {"hostname": "t1v-n-5269661a-w-3"},
        {"TPU_WORKER_HOSTNAMES": "a,b"},
        {"TPU_PROCESS_BOUNDS": "2,2,1"},
        {"MEGASCALE_NUM_SLICES": "2"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
        SRUN,
    ],
)
def test_the_plain_command_stops_before_the_backend_starts(start, monkeypatch, signs):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="--distributed"):
        patch.setattr(jax, "process_count", lambda: pytest.fail("The backend was started."))
        start(**signs)
    assert not start.joined
    start("--distributed", **signs)
    assert len(start.joined) == 1


@pytest.mark.parametrize(
    "signs",
    [
        {"hostname": "t1v-n-5269661a-w-0"},
        {"hostname": "t1v-n-5269661a-w-3", "TPU_PROCESS_BOUNDS": "1,1,1"},  # Told to use its own chips.
        {"TPU_WORKER_HOSTNAMES": "localhost"},
        {"SLURM_NTASKS": "4"},  # A batch script, without srun.
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"words": "--hosts 1"},
    ],
)
def test_a_lone_process_starts_and_joins_nobody(start, signs):
    start(**signs)
    assert not start.joined


def test_a_pod_that_gave_no_sign_is_noticed_once_it_has_started(start, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(UserError, match=r"4 hosts.*--distributed"):
        start()


def test_the_first_host_of_a_pod_does_not_wait_for_ever(start, monkeypatch, capsys):
    left = threading.Event()
    monkeypatch.setattr(process, "_TPU_START_SECONDS", 0.01)
    monkeypatch.setattr(interrupt, "leave_now", lambda status: left.set())
    monkeypatch.setattr(jax, "process_count", lambda: int(left.wait(20)))
    start(hostname="t1v-n-5269661a-w-0")
    assert left.is_set() and "--distributed" in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "after"), [("train", signal.SIG_IGN), ("eval", signal.SIG_DFL)])
def test_sigterm_ends_work_on_several_hosts_that_has_nothing_to_save(start, mode, after):
    original = signal.signal(signal.SIGTERM, signal.SIG_IGN)  # In place of JAX's handler.
    try:
        start("--distributed", mode=mode)
    finally:
        assert signal.signal(signal.SIGTERM, original) is after


@pytest.mark.parametrize("words", ["--hosts 2", "--host 0", "--coordinator here --hosts 2 --host 0"])
def test_hosts_must_be_named_in_full(start, words):
    with pytest.raises(UserError, match="HOST:PORT"):
        start(words)


@pytest.mark.parametrize(
    ("tasks", "node", "task", "visible", "more", "expected"),
    [
        ("1(x2)", 1, 0, "0,1,2,3", {}, [0, 1, 2, 3]),
        ("4(x2)", 0, 2, "0,1,2,3", {}, [2]),
        ("1(x2),2", 2, 1, "4,5,6,7", {}, [2, 3]),
        ("4", 0, 3, "0", {}, [0]),  # With --gpu-bind.
        ("2", 0, 1, "2,3", {"SLURM_GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("2", 0, 1, "", {}, None),
    ],
)
def test_slurm_tasks_share_out_every_gpu(start, tasks, node, task, visible, more, expected):
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": str(node), "SLURM_LOCALID": str(task)}
    start("--distributed", CUDA_VISIBLE_DEVICES=visible, **SRUN, **place, **more)
    assert start.joined == [{"local_device_ids": expected}] and cluster.tasks() == 4


@pytest.mark.parametrize(
    ("before", "sent", "stops"),
    [
        (signal.SIG_DFL, [signal.SIGHUP], True),
        (signal.SIG_DFL, [signal.SIGTERM, signal.SIGHUP], True),
        (signal.SIG_IGN, [signal.SIGHUP], False),  # Under nohup.
        (signal.SIG_IGN, [signal.SIGTERM, signal.SIGHUP], True),
    ],
)
def test_a_hang_up_asks_to_save_unless_it_is_ignored(before, sent, stops):
    original = signal.signal(signal.SIGHUP, before)
    try:
        with preemption.watch():
            assert signal.getsignal(signal.SIGHUP) is not signal.SIG_DFL and not preemption.requested()
            for number in sent:
                signal.raise_signal(number)
            assert preemption.requested() == stops
        assert signal.getsignal(signal.SIGHUP) is before
    finally:
        signal.signal(signal.SIGHUP, original)
