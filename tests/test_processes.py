"""Real processes: other device counts, two hosts on loopback, and SIGKILL."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from fsljax.training.logs import read_metrics


@pytest.fixture(scope="module")
def launch(tiny_config, tiny_data, tmp_path_factory):
    cache, started = tmp_path_factory.mktemp("compiled"), []

    def start(workdir, devices=1, hosts=1):
        command = [sys.executable, "-m", "fsljax.main", "--config", tiny_config, "--data", str(tiny_data)]
        command += ["--workdir", str(workdir), "--config.runtime.checkpoint_every=5"]
        flags = {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        }
        with socket.create_server(("127.0.0.1", 0)) as free:
            peers = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--hosts", str(hosts), "--host"]
        for host in range(hosts):
            own = [*peers, str(host)] if hosts > 1 else [f"--config.runtime.compilation_cache={cache}"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen(command + own, env=os.environ | flags, **pipes))
        return started[-hosts:]

    yield start
    for process in started:
        process.kill()


def finish(processes, code=0):
    outputs = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [code] * len(processes), outputs
    return [stdout for stdout, _ in outputs]


def signal_when(processes, path, number=signal.SIGKILL):
    while not path.exists():
        assert processes[0].poll() is None, processes[0].communicate()
        time.sleep(0.005)
    for process in processes:
        process.send_signal(number)
    if number == signal.SIGKILL:
        finish(processes, -number)


def numbers(folder):
    losses = [line["loss"] for line in read_metrics(folder) if "loss" in line]
    return losses, [row["accuracy"] for row in json.loads((folder / "results.json").read_text())["results"]]


@pytest.fixture(scope="module")
def undisturbed(launch, tmp_path_factory):
    finish(launch(folder := tmp_path_factory.mktemp("undisturbed")))
    return numbers(folder)


def assert_close(folder, expected):
    losses, accuracies = numbers(folder)
    assert len(losses) == 20  # Ten of Exemplar, then ten of the cosine classifier.
    np.testing.assert_allclose(losses, expected[0], atol=1e-4)
    np.testing.assert_allclose(accuracies, expected[1], atol=1)


def test_a_run_killed_in_each_stage_ends_with_the_same_numbers(launch, undisturbed, tmp_path):
    for marker in "pretrain/5", "cache", "train/5", "train/10":
        signal_when(launch(tmp_path), tmp_path / marker)
        assert not (tmp_path / "results.json").exists()
    finish(launch(tmp_path))
    assert numbers(tmp_path) == undisturbed


def test_two_hosts_of_two_devices_match_one_device(launch, undisturbed, tmp_path):
    first, second = finish(launch(tmp_path, devices=2, hosts=2))
    assert "| soc" in first and "| soc" not in second
    assert_close(tmp_path, undisturbed)


def test_a_run_preempted_on_two_hosts_finishes_on_four_devices_of_one(launch, undisturbed, tmp_path):
    hosts = launch(tmp_path, hosts=2)
    signal_when(hosts[1:], tmp_path / "metrics.jsonl", signal.SIGTERM)
    finish(hosts, 143)
    assert list((tmp_path / "pretrain").iterdir()) and not (tmp_path / "train" / "10").exists()
    finish(launch(tmp_path, devices=4))
    assert_close(tmp_path, undisturbed)
