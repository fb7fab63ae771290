"""Starting on one of several hosts. `jax.distributed.initialize` is replaced, so nothing is contacted."""

import argparse
import os
import signal
import socket
import threading
from unittest import mock

import jax
import pytest

from fsljax.cli import interrupt, process
from fsljax.core import cluster, preemption, sharding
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

    def initialize(coordinator=None, hosts=None, host=None, **options):
        start.joined.append(options | ({"place": (hosts, host)} if coordinator else {}))

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(cluster.glob, "glob", lambda pattern: [])
    monkeypatch.setattr(process, "keep_freed_memory", lambda: None)
    return start


@pytest.mark.parametrize(
    "signs",
    [
        {"hostname": "t1v-n-5269661a-w-3"},
        {"TPU_WORKER_HOSTNAMES": "a,b"},
        {"TPU_PROCESS_BOUNDS": "2,2,1"},
        {"MEGASCALE_NUM_SLICES": "2"},
        {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_MCA_orte_hnp_uri": "1.0;tcp://127.0.0.1:1"},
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


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_sigterm_ends_work_on_several_hosts_that_has_nothing_to_save(start, monkeypatch, mode):
    original = signal.getsignal(signal.SIGTERM)
    # Ignoring the signal stands in for JAX's handler.
    monkeypatch.setattr(sharding, "join_hosts", lambda **_: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    try:
        start("--distributed", mode=mode)
    finally:
        assert signal.signal(signal.SIGTERM, original) is (original if mode == "eval" else signal.SIG_IGN)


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
        ("2", 0, 1, "0,1", {"SLURM_TRES_BIND": "gres/gpu:per_task:2"}, [0, 1]),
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


@pytest.mark.parametrize(("tasks_here", "expected"), [("1", [0, 1, 2, 3]), ("2", [2, 3])])
def test_open_mpi_5_is_advised_a_flag_that_works_and_uses_every_gpu(start, monkeypatch, tasks_here, expected):
    monkeypatch.setattr(cluster.glob, "glob", lambda pattern: [f"/dev/nvidia{n}" for n in range(4)])
    place = {"SIZE": "4", "RANK": "3", "LOCAL_SIZE": tasks_here, "LOCAL_RANK": str(int(tasks_here) - 1)}
    signs = {f"OMPI_COMM_WORLD_{name}": value for name, value in place.items()}
    for words in "", "--distributed":
        with pytest.raises(UserError, match="--coordinator HOST:PORT"):
            start(words, **signs)
    start("--coordinator 127.0.0.1:8476", **signs)
    (joined,) = start.joined
    assert (joined["place"], joined["local_device_ids"]) == ((4, 3), expected)


@pytest.mark.parametrize(
    ("name", "address", "bindable", "everywhere"),
    [
        ("127.0.0.1", "127.0.0.1", True, False),
        ("localhost", "127.0.0.1", True, False),
        ("node0", "192.0.2.1", True, False),
        ("node0", "127.0.1.1", True, True),  # Debian's /etc/hosts.
        ("192.0.2.1", "192.0.2.1", False, True),  # Behind NAT.
    ],
)
def test_the_coordinator_listens_widely_only_if_it_must(
    start, monkeypatch, name, address, bindable, everywhere
):
    trial = mock.MagicMock()
    trial.return_value.__enter__.return_value.bind.side_effect = None if bindable else OSError
    monkeypatch.setattr(socket, "socket", trial)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, 0, 0, "", (address, 0))])
    start(f"--coordinator {name}:8476 --hosts 2 --host 0")
    assert start.joined[0]["coordinator_bind_address"] == (None if everywhere else f"{name}:8476")


@pytest.mark.parametrize(("platforms", "one_arena"), [("cpu", True), ("", False)])
def test_only_a_host_without_an_accelerator_gets_one_malloc_arena(monkeypatch, platforms, one_arena):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(process.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(process.importlib.util, "find_spec", lambda name: name == "libtpu")
    monkeypatch.setattr(process.ctypes, "CDLL", libc := mock.Mock())
    process.keep_freed_memory()
    assert (mock.call(-8, 1) in libc.return_value.mallopt.mock_calls) == one_arena


@pytest.mark.parametrize(("words", "cached"), [("", True), ("--distributed", False)])
def test_only_a_lone_host_keeps_compiled_programs_by_default(start, monkeypatch, words, cached):
    monkeypatch.setattr(process, "keep_compiled_programs", keep := mock.Mock())
    start(words)
    assert keep.called == cached
