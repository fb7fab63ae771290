"""scripts/launch_pod.sh against two pretend hosts. Their commands really run, each in a home of its own.

`gcloud`, pip, uv and fsljax are stubs, and the real ones are not on the path.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the hosts' side needs Linux")

SCRIPT = Path(__file__).parents[2] / "scripts" / "launch_pod.sh"
TOOLS = (
    "basename bash cat chmod cksum cp cut date dirname flock ln mkdir mktemp rm sed setsid sleep "
    "tail tar true"
)
STUBS = {
    # Like the real one after a lost connection, it sends each command twice: first both at once, then again.
    "gcloud": """
        [[ "$1 $2 $3 ${*: -2}" == "compute tpus tpu-vm --zone=a zone --worker=all" ]] || exit 2
        status=0
        for home in "$HOSTS"/*; do
          if [[ $4 == scp ]]; then cp "${@:5:$#-7}" "$home"; continue; fi
          remote() { (cd "$home"; unset HF_TOKEN; HOME=$home bash -c "${1#--command=}"); }
          remote "$6" &>/dev/null &
          remote "$6" || status=$?
          wait
          if [[ $status == 0 && $6 != *follow ]]; then remote "$6" || status=$?; fi
        done
        exit $status""",
    "python3": """
        [[ "$1 $2 $3 ${*: -3}" == "-m pip install --target tools uv" ]] || exit 2
        mkdir -p tools/bin; cp "$STUBS/uv" tools/bin""",
    "uv": """
        if [[ $1 == venv ]]; then [[ $* == *"--python 3.11"* ]] && mkdir -p env/bin; fi
        if [[ $1 == pip ]]; then
          [[ -f source/pyproject.toml && -f source/configs/cosoc.py && -f source/fsljax/runs/__init__.py ]]
          [[ ! -e ~/offline ]]
          echo "$*" >~/installed
          cp "$STUBS/fsljax" env/bin
        fi""",
    "fsljax": """
        if [[ $* == *--typo* ]]; then echo Unknown argument >&2; exit 1; fi
        if [[ $2 == --print-config ]]; then exit; fi
        trap 'echo saved; exit 143' TERM
        printf '%s\\0' "$@" >~/arguments
        printf %s "${HF_TOKEN-}" >~/token
        echo $$ >>~/starts
        echo training
        for _ in {1..600}; do sleep 0.1; done""",
}


class Pod:
    def __init__(self, root):
        self.laptop, self.homes = root / "laptop", [root / "hosts" / name for name in ("0", "1")]
        for folder in self.laptop, *self.homes, root / "bin", root / "stubs":
            folder.mkdir(parents=True)
        for tool in TOOLS.split():
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        for name, body in STUBS.items():
            file = root / ("bin" if name in ("gcloud", "python3") else "stubs") / name
            file.write_text(f"#!{shutil.which('bash')}\nset -e{body}\n")
            file.chmod(0o755)
        folders = {"PATH": "bin", "STUBS": "stubs", "HOSTS": "hosts", "HOME": "laptop"}
        self.env = {name: str(root / folder) for name, folder in folders.items()}

    def __call__(self, *words):
        """Returning at all shows that the run holds none of the connection's pipes."""
        command = [SCRIPT, "my-tpu", "a zone", *words]
        return subprocess.run(
            command, cwd=self.laptop, env=self.env, capture_output=True, text=True, timeout=30
        )

    def starts(self):
        files = [home / "starts" for home in self.homes]
        return [list(map(int, file.read_text().split())) if file.exists() else [] for file in files]

    def wait_until_training(self):
        deadline = time.monotonic() + 20
        while not all("training" in (home / "fsljax-pod/run.log").read_text() for home in self.homes):
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def pod(tmp_path):
    yield (pod := Pod(tmp_path))
    for home, starts in zip(pod.homes, pod.starts(), strict=True):
        if starts and "ended" not in (home / "fsljax-pod/run.log").read_text():
            with contextlib.suppress(ProcessLookupError):
                os.kill(starts[-1], signal.SIGKILL)


def test_a_run_starts_once_a_host_and_can_be_stopped_followed_and_resumed(pod):
    words = "--config", "cosoc", "--workdir", "/shared/run"
    launched = pod(*words)
    assert launched.returncode == 0, launched.stderr
    assert "my-tpu a\\ zone follow" in launched.stdout and "my-tpu a\\ zone stop" in launched.stdout
    pod.wait_until_training()
    assert all(len(starts) == 1 and os.getsid(starts[0]) != os.getsid(0) for starts in pod.starts())

    second = pod(*words)
    assert second.returncode == 1 and "A run is going on" in second.stderr
    assert pod("stop").returncode == 0
    log = pod("follow").stdout
    assert log.count("saved") == log.count("ended with status 143") == 2

    assert pod(*words).returncode == 0
    pod.wait_until_training()
    assert [len(starts) for starts in pod.starts()] == [2, 2]
    assert not list(pod.homes[0].glob("*.tar"))


def test_files_are_copied_and_text_stays_text(pod):
    text = '--config.name=it\'s "a" $(mkdir ~/ran) `mkdir ~/ran`; é\n*'
    files = ["my configs/a;b.py", "my configs/helper.py", "one/p.py", "two/p.py", "old run/train/5/x"]
    for name in files:
        (pod.laptop / name).parent.mkdir(parents=True, exist_ok=True)
        (pod.laptop / name).write_text(name)
    words = ["--config", "my configs/a;b.py:small", "--plugin=~/one/p.py", "--plugin", "two/p.py"]
    launched = pod(*words, "--config.init=old run/", text, "--config.seed", "", "--data", "/mnt/a b")
    assert launched.returncode == 0 and "must share the run's folder" in launched.stderr, launched.stderr
    pod.wait_until_training()
    for home in pod.homes:
        run, distributed, *received, _ = (home / "arguments").read_text().split("\0")
        assert [run, distributed] == ["run", "--distributed"]
        assert received[4:] == [text, "--config.seed", "", "--data=/mnt/a b"]
        config, one, two, init = (home / "fsljax-pod" / word.partition("=")[2] for word in received[:4])
        assert config.name == "a;b.py:small"
        copies = [config.with_name("a;b.py"), config.with_name("helper.py"), one, two, init / "train/5/x"]
        assert [copy.read_text() for copy in copies] == files
    assert not any((folder / "ran").exists() for folder in (pod.laptop, *pod.homes))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--typo"], "Unknown argument"),
        (["--plugin", "absent.py"], "no plugin absent.py"),
        (["--data", "."], "fsljax data pack"),
        (["--workdir"], "needs a value"),
    ],
)
def test_a_mistake_shows_at_once_and_starts_nothing(pod, words, message):
    launched = pod("--config", "cosoc", *words)
    assert launched.returncode == 1 and message in launched.stderr
    assert pod.starts() == [[], []]


def test_no_host_starts_if_one_cannot_install(pod):
    (pod.homes[1] / "offline").touch()
    assert pod("--config", "cosoc").returncode == 1
    assert not any((home / "fsljax-pod/run.log").exists() for home in pod.homes)


def test_the_hosts_get_the_extras_labels_and_token_that_a_run_needs(pod):
    files = ["a/train.csv", "b/my test.csv", "init/model.npz", "cos/model.npz"]
    for name in *files, "needs.txt":
        (pod.laptop / name).parent.mkdir(exist_ok=True)
        (pod.laptop / name).write_text(name)
    pod.env["HF_TOKEN"] = token = "made up; $(mkdir ~/ran)"
    labels = f"--labels={files[0]},with-the-data.csv,{files[1]}"
    weights = f"--config.init={files[2]}", f"--config.cos.backbone={files[3]}"
    launched = pod("--requirements", "needs.txt", labels, *weights)
    assert launched.returncode == 0 and token not in launched.stdout + launched.stderr, launched.stderr
    pod.wait_until_training()
    for home in pod.homes:
        there, installed = home / "fsljax-pod", (home / "installed").read_text()
        values = [word.partition("=")[2] for word in (home / "arguments").read_text().split("\0")[2:-1]]
        train, left, test, init, cos = ",".join(values).split(",")
        assert [(there / name).read_text() for name in (train, test, init, cos)] == files
        assert left == "with-the-data.csv"
        assert all(word in installed for word in ("tfds", "parquet", "heic", "requirements.txt"))
        assert (there / "requirements.txt").read_text() == "needs.txt\n"
        assert (home / "token").read_text() == token and not (there / "environment").stat().st_mode & 0o077
