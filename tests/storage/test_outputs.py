import errno
import os
import resource
import stat
import threading

import numpy as np
import pytest

from fsljax.core import storage
from fsljax.core.errors import StorageError, UserError
from fsljax.report import page

WRITERS = {
    "bytes": lambda path: storage.write_bytes(path, b"new" * 2000),
    "json": lambda path: storage.write_json(path, {"results": list(range(2000))}),
    "npz": lambda path: storage.write_arrays(path, "features", {}, vectors=np.arange(2000)),
    "page": lambda path: page.write_page(path, "title", "text" * 2000),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@each_writer
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_link_stays_and_its_target_keeps_its_mode(tmp_path, write, mode):
    target, link = tmp_path / "target", tmp_path / "links" / "link"
    target.write_text("old")
    target.chmod(mode)
    link.parent.mkdir()
    link.symlink_to("../target")
    write(link)
    assert link.is_symlink() and target.stat().st_size > 2000
    assert stat.S_IMODE(target.stat().st_mode) == mode
    assert sorted(os.listdir(tmp_path)) == ["links", "target"]


def test_a_new_file_follows_the_umask_and_a_private_one_is_never_exposed(tmp_path):
    (tmp_path / "plain").touch()
    storage.write_bytes(file := tmp_path / ("n" * 255), b"")
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode
    file.chmod(0o600)
    with storage.writing(file) as stream:
        assert stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept(tmp_path):
    (file := tmp_path / "file").touch()
    os.chown(file, 4321, 1234)
    storage.check_replaceable(file, "results")  # epath's `stat` fails for an owner without a name.
    storage.write_bytes(file, b"new")
    assert (file.stat().st_uid, file.stat().st_gid) == (4321, 1234)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
def test_a_read_only_file_is_refused(tmp_path):
    (file := tmp_path / "file").touch(0o444)
    for attempt in storage.check_replaceable, WRITERS["bytes"]:
        with pytest.raises(StorageError, match="read-only"):
            attempt(file)


@each_writer
def test_a_named_pipe_is_written_to(tmp_path, write):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    storage.check_replaceable(pipe, "results")
    write(pipe)
    reader.join(10)
    assert pipe.is_fifo() and len(received[0]) > 2000
    if write is WRITERS["npz"]:
        (tmp_path / "copy").write_bytes(received[0])
        assert storage.read_arrays(tmp_path / "copy", "features")[1]["vectors"][-1] == 1999


def test_standard_output_is_added_to_even_when_it_is_a_file(capfd):
    os.write(1, b"before ")
    storage.check_replaceable("/dev/stdout", "results")
    storage.write_bytes("/dev/stdout", b"ours")
    os.write(1, b" after")
    assert capfd.readouterr().out == "before ours after"


def test_two_writers_each_write_a_whole_file(tmp_path):
    file = tmp_path / "file"
    with storage.writing(file) as first:
        first.write(b"1" * 20_000)
        storage.write_bytes(file, b"2" * 30_000)
        assert file.read_bytes() == b"2" * 30_000
    assert file.read_bytes() == b"1" * 20_000 and os.listdir(tmp_path) == ["file"]


@each_writer
def test_a_full_disk_keeps_the_old_file_and_leaves_no_other(tmp_path, write):
    (file := tmp_path / "file").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(StorageError, match=f"Cannot write {file}: {os.strerror(errno.EFBIG)}"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write(file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_text() == "old" and os.listdir(tmp_path) == ["file"]


def test_an_interrupt_leaves_nothing_even_if_the_process_cannot_unwind(tmp_path):
    with pytest.raises(KeyboardInterrupt), storage.writing(tmp_path / "file"):
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)
    with pytest.raises(StorageError), storage.writing(tmp_path / "file"):
        storage.discard_unfinished()
        assert not os.listdir(tmp_path)


def test_text_is_utf8_and_other_names_keep_their_bytes(tmp_path):
    with storage.writing(tmp_path / "file", text=True) as stream:
        stream.write("é\r\n" + b"caf\xe9".decode(errors="surrogateescape"))
    assert (tmp_path / "file").read_bytes() == b"\xc3\xa9\r\ncaf\xe9"


def test_an_output_replaces_only_its_own_kind(tmp_path):
    guards = {
        "json": lambda path: storage.check_replaceable(path, "results"),
        "npz": lambda path: storage.check_replaceable(path, "features"),
        "page": page.check_replaceable,
        "csv": lambda path: storage.check_replaceable(path, "predictions", "path,label\n"),
        "other npz": lambda path: storage.check_replaceable(path, "classifier"),
        "nothing": storage.check_replaceable,
    }
    for name, write in WRITERS.items():
        write(tmp_path / name)
    (tmp_path / "csv").write_bytes(b"\xef\xbb\xbfpath,label\r\na,b\r\n")
    (tmp_path / "foreign").write_text('{"results": []}')
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty").touch()
    for kind, guard in guards.items():
        for name in [*os.listdir(tmp_path), "new/file"]:
            if name in (kind, "empty", "new/file"):
                guard(tmp_path / name)
            else:
                with pytest.raises(UserError, match=f"{name} exists"):
                    guard(tmp_path / name)
    with pytest.raises(UserError, match="csv is not a folder"):
        storage.check_replaceable(tmp_path / "csv" / "file")


def test_a_runs_results_are_not_replaced_even_through_a_link(tmp_path):
    for name in "results.json", "data.json":
        WRITERS["json"](tmp_path / "run" / name)
    (tmp_path / "latest.json").symlink_to("run/results.json")
    for name in "run/results.json", "latest.json":
        with pytest.raises(UserError, match="belongs to the run"):
            storage.check_replaceable(tmp_path / name, "results")


@pytest.mark.parametrize("attempt", [storage.check_replaceable, *WRITERS.values()])
@pytest.mark.parametrize("name", ["sorted/", "sorted/.", "sorted/inner/.."])
def test_a_folders_name_is_never_given_to_a_file(tmp_path, attempt, name):
    with pytest.raises(UserError, match="names a folder"):
        attempt(f"{tmp_path}/{name}")
    assert not os.listdir(tmp_path)


def test_an_output_is_not_blamed_for_the_work_that_fills_it(tmp_path):
    with pytest.raises(ConnectionResetError), storage.writing(tmp_path / "file", text=True) as stream:
        stream.write("first row")
        raise ConnectionResetError
    assert not os.listdir(tmp_path)


def test_an_npz_holds_only_what_it_is_given_and_never_a_pickle(tmp_path):
    WRITERS["npz"](tmp_path / "file")
    assert sorted(storage.read_npz(tmp_path / "file", "features")) == ["header", "vectors"]
    with pytest.raises((TypeError, ValueError), match=r"pickle|references|object"):
        storage.write_arrays(tmp_path / "file", "features", {}, names=np.array([{}]))


def test_skipped_arrays_are_neither_read_nor_checked(tmp_path):
    storage.write_arrays(file := tmp_path / "file", "episodes", {}, large=np.full(99, 7, np.uint8), small=[1])
    file.write_bytes(file.read_bytes().replace(bytes([7]) * 99, bytes(99)))
    assert list(storage.read_arrays(file, "episodes", skip=("lar",))[1]) == ["small"]
    with pytest.raises(UserError, match="damaged"):
        storage.read_arrays(file, "episodes")
