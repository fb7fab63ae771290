"""Real processes: other device counts, two hosts on loopback, and signals."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from fsljax import cli
from fsljax.training.logs import read_metrics


def run_alone(words, devices):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_disable_most_optimizations", True)
    sys.exit(cli.main(["run", *words]))


@pytest.fixture(scope="module")
def flags(tiny_config, tiny_data):
    return ["--config", tiny_config, "--data", str(tiny_data), "--config.runtime.checkpoint_every=5"]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    """Runs on one host, to the end or until `killed_at` appears. Forking spares each run the imports."""
    cache, context = tmp_path_factory.mktemp("compiled"), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fsljax.pipeline", "tensorboardX"])

    def run(workdir, devices=1, killed_at=None):
        words = [*flags, f"--workdir={workdir}", f"--config.runtime.compilation_cache={cache}"]
        (process := context.Process(target=run_alone, args=(words, devices))).start()
        try:
            if killed_at:
                wait_for(workdir / killed_at, process.is_alive)
            else:
                process.join(400)
        finally:
            process.kill()
            process.join()
        assert process.exitcode == (-signal.SIGKILL if killed_at else 0)

    return run


@pytest.fixture
def two_hosts(flags):
    started = []

    def start(workdir, devices):
        with socket.create_server(("127.0.0.1", 0)) as free:
            peers = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--hosts=2"]
        command = [sys.executable, "-m", "fsljax.main", *flags, f"--workdir={workdir}", *peers]
        env = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        hang_up = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
        started.extend(subprocess.Popen([*command, f"--host={host}"], env=env, **pipes) for host in (0, 1))
        signal.signal(signal.SIGHUP, hang_up)
        return started

    yield start
    for process in started:
        process.kill()


def finish(processes, code=0):
    outputs = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [code] * len(processes), outputs
    return [stdout for stdout, _ in outputs]


def wait_for(path, alive):
    while not path.exists():
        assert alive()
        time.sleep(0.005)


def numbers(folder):
    losses = [line["loss"] for line in read_metrics(folder) if "loss" in line]
    return losses, [row["accuracy"] for row in json.loads((folder / "results.json").read_text())["results"]]


@pytest.fixture(scope="module")
def undisturbed(alone, tmp_path_factory):
    alone(folder := tmp_path_factory.mktemp("undisturbed"))
    return numbers(folder)


def assert_close(folder, expected):
    losses, accuracies = numbers(folder)
    assert len(losses) == 20  # Ten of Exemplar, then ten of the cosine classifier.
    np.testing.assert_allclose(losses, expected[0], atol=1e-4)
    np.testing.assert_allclose(accuracies, expected[1], atol=1)


def test_a_run_killed_in_each_stage_ends_with_the_same_numbers(alone, undisturbed, tmp_path):
    for marker in "pretrain/5", "cache", "train/5", "train/10":
        alone(tmp_path, killed_at=marker)
        assert not (tmp_path / "results.json").exists()
    alone(tmp_path)
    assert numbers(tmp_path) == undisturbed


def test_two_hosts_of_two_devices_match_one_device(two_hosts, undisturbed, tmp_path):
    first, second = finish(two_hosts(tmp_path, devices=2))
    assert "| soc" in first and "| soc" not in second
    assert_close(tmp_path, undisturbed)


def test_a_run_preempted_on_two_hosts_ends_on_four_devices_of_one(two_hosts, alone, undisturbed, tmp_path):
    hosts = two_hosts(tmp_path, devices=1)
    wait_for(tmp_path / "metrics.jsonl", lambda: hosts[1].poll() is None)
    hosts[1].send_signal(signal.SIGHUP)  # Which it passes on to JAX as SIGTERM, so this tries both.
    finish(hosts, 143)
    assert list((tmp_path / "pretrain").iterdir()) and not (tmp_path / "train" / "10").exists()
    alone(tmp_path, devices=4)
    assert_close(tmp_path, undisturbed)
