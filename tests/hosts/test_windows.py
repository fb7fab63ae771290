"""Windows is only simulated, by removing the names and modules that it lacks."""

import json
import os
import subprocess
import sys

# Libraries choose their own code by the platform, which is still the real one. So only fsljax loses modules.
PROGRAM = """
import builtins, contextlib, io, json, os, signal, sys
import jax, grain, orbax.checkpoint, psutil, joblib

for name in "SIGHUP SIGUSR1 SIGUSR2 SIGKILL SIGPIPE SIGALRM SIGQUIT pthread_sigmask alarm".split():
    delattr(signal, name)
for name in "chown fchown sysconf set_blocking fork killpg setsid getsid mkfifo".split():
    delattr(os, name)
real_import = builtins.__import__

def windows_import(name, globals=None, *rest, **options):
    lacking = name.partition(".")[0] in ("resource", "fcntl", "pwd", "grp", "termios", "array_record")
    if lacking and (globals or {}).get("__name__", "").startswith("fsljax"):
        raise ModuleNotFoundError(name)
    return real_import(name, globals, *rest, **options)

builtins.__import__ = windows_import
from fsljax import cli
from fsljax.core import resources

assert 0 < resources.peak_memory() < resources.memory()
results = []
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(log := io.StringIO()):
        results.append((cli.main(words), log.getvalue()))
print(json.dumps(results))
"""


def test_the_main_commands_work_and_the_others_refuse_in_one_line(
    tiny_data, tiny_config, make_folders, tmp_path
):
    run, photos = str(tmp_path / "run"), str(tiny_data / "test")
    train = [
        "run",
        "--config",
        tiny_config,
        "--data",
        str(tiny_data),
        "--config.pretrain.objective.name=none",
    ]
    train += [
        "--config.train.foreground=none",
        "--config.train.validation.every=0",
        "--config.eval.methods=proto",
    ]
    classifier = [photos, "--support", photos, "--backbone", run, "--method", "proto"]
    predict = ["predict", *classifier, "--output", str(tmp_path / "answers.csv")]
    score = ["score", str(tmp_path / "held out"), *classifier[1:]]
    make_folders(tmp_path / "held out", {f"test{n}": 2 for n in range(3)}, seed=1)
    working = [[*train, "--workdir", run], predict, predict, score]
    refused = [
        ["data", "pack", str(tiny_data), str(tmp_path / "pack")],
        [*train, "--workdir", f"{run}2", "--config.runtime.images=streamed", "--config.runtime.workers=1"],
        [*train, "--coordinator", "127.0.0.1:1", "--hosts", "2", "--host", "0"],
    ]
    command = [sys.executable, "-c", PROGRAM, json.dumps(working + refused)]
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "true"}
    ended = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
    assert ended.returncode == 0, ended.stderr
    results = json.loads(ended.stdout.splitlines()[-1])
    assert [status for status, _ in results] == [0] * len(working) + [1] * len(refused), results
    assert all("on Windows. Use WSL" in log.splitlines()[-1] for _, log in results[len(working) :])
