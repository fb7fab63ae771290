import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fsljax.core import storage
from fsljax.core.errors import InUse
from tests.bucket import Bucket

COUNT = """
import sys, time
from fsljax.core import storage
print(flush=True); input()
for _ in range(20):
    with storage.locked(sys.argv[1]):
        count = int(storage.read_bytes(sys.argv[1]))
        time.sleep(0.002)
        storage.write_bytes(sys.argv[1], b"%d" % (count + 1))
    time.sleep(0.004)
"""


def test_no_update_is_lost_by_any_name_and_no_lock_file_stays(tmp_path):
    (file := tmp_path / "count").write_text("0")
    (link := tmp_path / "link").symlink_to(file)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    processes = [
        subprocess.Popen([sys.executable, "-c", COUNT, name], **pipes) for name in (file, link, file)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert [process.wait(60) for process in processes] == [0, 0, 0]
    assert file.read_text() == "60" and sorted(os.listdir(tmp_path)) == ["count", "link"]


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_the_holder_may_enter_again_but_nobody_else(tmp_path, monkeypatch, where):
    Bucket(tmp_path / "bucket", monkeypatch)
    file = tmp_path / where / "new" / ("n" * 255)

    def enter():
        with storage.locked(file, wait=False):
            return threading.get_ident()

    with ThreadPoolExecutor(1) as other:
        with storage.locked(file):
            assert enter() == threading.get_ident()
            assert isinstance(other.submit(enter).exception(), InUse)
        assert other.submit(enter).result()
    assert not os.listdir(file.parent)


def test_the_lock_file_of_a_killed_process_blocks_nobody(tmp_path):
    (tmp_path / ".file.lock").touch()
    with storage.locked(tmp_path / "file", wait=False):
        pass
    assert not os.listdir(tmp_path)
