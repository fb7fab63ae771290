"""What every command gets from `fsljax.cli.main`. A few lines that need no JAX stand in for the work."""

import errno
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from unittest import mock

import pytest

from fsljax import cli
from fsljax.core.errors import StorageError, UserError

PROGRAM = """
import logging, os, pathlib, sys, threading, time
from fsljax import cli
def work(args):
{}
cli.report._report = cli.data._check = cli.run._run = cli.evaluate._evaluate = cli.predict._predict = work
sys.exit(cli.main())
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(work, words=("report", "RUN"), env=(), **streams):
        command = [
            sys.executable,
            "-c",
            PROGRAM.format(textwrap.indent(textwrap.dedent(work), "    ")),
            *words,
        ]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        env = os.environ | {"HERE": str(tmp_path)} | dict(env)
        # A test runner in the background would hand down ignored signals.
        handlers = {n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGHUP)}
        started.append(subprocess.Popen(command, env=env, **streams))
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    "work",
    [
        "import atexit; atexit.register(os.abort); print(flush=True); time.sleep(600)",  # As XLA may.
        "threading.Thread(target=time.sleep, args=(600,)).start(); print(flush=True); time.sleep(600)",
        "try: print(flush=True); time.sleep(600)\nexcept KeyboardInterrupt: raise ImportError",
    ],
)
def test_ctrl_c_ends_a_command_despite_its_threads_and_handlers(start, work):
    process = start(work)
    process.stdout.readline()
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20) == (b"", b"") and process.returncode == 130


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_long_call_and_leaves_files_as_they_were(start, tmp_path, number):
    """Like a compilation, the hash does not return to Python on a signal."""
    (tmp_path / "out").write_text("old")
    process = start(
        """
        import hashlib
        from fsljax.core import storage
        out = os.environ["HERE"] + "/out"
        with storage.locked(out), storage.temporary_folder(), storage.writing(out) as file:
            file.write(b"new"); print(flush=True); hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)""",
        env={"TMPDIR": str(tmp_path)},
    )
    process.stdout.readline()
    time.sleep(0.1)
    process.send_signal(number)
    assert process.wait(20) == 128 + number and [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_work_that_takes_sigterm_over_has_time_to_save(start):
    process = start("""
        import signal
        cli.interrupt._GRACE_SECONDS = 0
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.raise_signal(signal.SIGTERM); time.sleep(0.3); print("saved")""")
    assert process.communicate(timeout=20) == (b"saved\n", b"") and process.returncode == 0


def test_a_reader_that_leaves_costs_neither_a_message_nor_a_file(start, tmp_path):
    process = start("""
        while not sys.stdout.buffer.raw.lost: print("row")
        print("more")
        pathlib.Path(os.environ["HERE"], "report").touch()""")
    assert process.stdout.readline() == b"row\n"
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 0) and (tmp_path / "report").exists()


@pytest.mark.parametrize("terminal", [False, True])
def test_work_goes_on_when_the_log_has_closed(start, terminal):
    ours, theirs = pty.openpty() if terminal else os.pipe()
    work = """
        from fsljax.core.progress import progress
        with progress("train", 2, "steps") as advance:
            print(flush=True); input()
            advance(1); logging.getLogger("fsljax.x").info("step 1"); advance(1)
        print("done")"""
    process = start(work, env={"TERM": "xterm"}, stderr=theirs)
    process.stdout.readline()
    os.close(ours), os.close(theirs)
    assert process.communicate(b"\n", timeout=20)[0] == b"done\n" and process.returncode == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_table_that_cannot_be_written_is_an_error(start):
    with open("/dev/full", "w") as full:
        process = start("print('table')", stdout=full)
    assert process.wait() == 1
    assert b"The disk is full" in (said := process.stderr.read()) and said.count(b"\n") == 1


def test_any_name_can_be_shown_under_an_ascii_locale(start):
    work = r"""
        print("caf\xe9 \xb1", os.fsdecode(b"\xff.jpg"))
        raise cli.UserError("caf\xe9")"""
    process = start(work, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert process.communicate() == ("café ± ".encode() + b"\xff.jpg\n", "fsljax: café\n".encode())


@pytest.mark.parametrize(
    ("words", "pod", "platform"),
    [
        ("report RUN", "", "cpu"),
        ("data check DATA", "", "cpu"),
        ("run --config cosoc --print-config", "", "cpu"),
        ("predict QUERY --support DIR", "a,b", "cpu"),
        ("predict QUERY --support DIR", "", "tpu"),
        ("run --config cosoc", "a,b", "tpu"),
    ],
)
def test_side_commands_leave_the_accelerator_even_to_their_plugins(start, tmp_path, words, pod, platform):
    (plugin := tmp_path / "shows.py").write_text("import os; print(os.environ['JAX_PLATFORMS'])")
    env = {"JAX_PLATFORMS": "tpu", "TPU_WORKER_HOSTNAMES": pod}
    process = start("print('work')", [*words.split(), "--plugin", plugin], env, text=True)
    assert process.communicate() == (f"{platform}\nwork\n", "")


def test_plugins_load_in_order_and_before_help(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "first", "second":
        (tmp_path / f"{name}_plugin.py").write_text(f"print('{name}')")
    plugins = "--plugin", f"{tmp_path}/first_plugin.py", f"--plugin={tmp_path}/second_plugin.py"
    with pytest.raises(SystemExit):
        cli.main(["evaluate", "--help", *plugins])
    assert capsys.readouterr().out.startswith("first\nsecond\nusage:")
    assert cli.main(["export", "RUN", "FILE", "--plugin", "absent.py"]) == 1
    assert "absent.py" in capsys.readouterr().err


class HttpError(Exception):
    __module__ = "gcsfs.retry"


@pytest.mark.parametrize(
    ("error", "full"),
    [
        (HttpError("Too many\nrequests, 429"), False),
        (PermissionError(errno.EACCES, os.strerror(errno.EACCES), "file"), False),
        (UserError("No."), False),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), True),
        (StorageError(f"Cannot write x: {os.strerror(errno.EDQUOT)}."), True),
    ],
)
def test_faults_of_storage_give_one_line(monkeypatch, capsys, error, full):
    def fail(args):
        raise error

    monkeypatch.setattr(cli.report, "_report", fail)
    assert cli.main(["report", "RUN"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(error).split()[-1] in line and ("disk is full" in line) == full


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: 9 GB\nmore"), OSError(errno.ENOMEM, "No")]
)
def test_a_lack_of_memory_is_named_in_one_line(monkeypatch, capsys, error):
    monkeypatch.setattr(cli.report, "_report", mock.Mock(side_effect=error))
    assert cli.main(["report", "RUN"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fsljax: Out of memory")


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(cli.report, "_report", lambda args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli.main(["report", "RUN"])
