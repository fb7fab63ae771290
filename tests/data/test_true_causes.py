"""A sound image is never called unreadable, and so never skipped, when something else has failed."""

import dataclasses
import errno
import io
import os
import subprocess
import sys

import pytest
from gcsfs.retry import HttpError
from PIL import Image

from fsljax.core import resources, storage
from fsljax.core.errors import OutOfMemory, StorageError, UserError
from fsljax.data import workers
from fsljax.data.layout import Layout
from fsljax.data.pixels import failures, images
from fsljax.data.sources import open_dataset
from fsljax.data.survey import survey
from tests.bucket import Bucket


@pytest.mark.parametrize(
    ("number", "raised"),
    [
        (errno.EIO, StorageError),
        (errno.ESTALE, StorageError),
        (errno.EMFILE, StorageError),
        (errno.ENOMEM, OutOfMemory),
    ],
)
def test_a_failing_disk_stops_the_survey(make_folders, tmp_path, monkeypatch, number, raised):
    listed = open_dataset(str(make_folders(tmp_path, {"a": 2, "b": 2}))).splits["all"]

    def flaky(path, mode):
        if path.endswith("b/1.png"):
            raise OSError(number, os.strerror(number))
        return open(path, mode)

    monkeypatch.setattr(images, "open", flaky, raising=False)
    with pytest.raises(raised, match=r"b/1\.png"):
        survey(listed, skip_unreadable=True)


@pytest.mark.parametrize("error", [OSError("Forbidden"), HttpError({"code": 503, "message": "Unavailable"})])
def test_in_a_bucket_only_a_missing_image_is_skipped(make_folders, tmp_path, monkeypatch, error):
    bucket = Bucket(tmp_path / "bucket", monkeypatch)
    listed = open_dataset(str(make_folders(bucket.root, {"a": 2, "b": 2}))).splits["all"]
    bucket.fail = lambda method, path: error if path.endswith("b/1.png") else None
    with pytest.raises(StorageError, match=r"Forbidden|Unavailable"):
        survey(listed, skip_unreadable=True)
    bucket.fail = lambda method, path: None
    (bucket.root / "b/1.png").unlink()
    assert len(survey(listed, skip_unreadable=True)) == 3


SHORT_OF_MEMORY = """
import io, os, resource
from PIL import Image
from fsljax.data.pixels.images import load

picture = Image.linear_gradient("L").resize((2000, 1500)).convert("RGB")
for format, options in [
    ("JPEG", {"progressive": True}),
    ("WEBP", {"method": 0}),
    ("TIFF", {"compression": "tiff_lzw", "strip_size": 2**30}),
]:
    picture.save(file := io.BytesIO(), format, **options)
    for spare in range(2, 30, 4):
        if not os.fork():
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20,) * 2)
            try:
                load(file.getvalue(), "photo")
            except Exception as error:
                print(type(error).__name__, type(error.__cause__).__name__, flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_codecs_that_call_a_lack_of_memory_damage_are_not_believed():
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # Freed memory must go back to the system.
    lines = subprocess.check_output([sys.executable, "-c", SHORT_OF_MEMORY], env=env, text=True).splitlines()
    assert set(lines) == {"OutOfMemory MemoryError", "OutOfMemory OSError"}


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"xmp": b"text"}])
def test_the_size_of_each_kind_of_webp_is_read_from_its_header(options):
    Image.new("RGB", (301, 77)).save(file := io.BytesIO(), "WEBP", **options)
    assert failures.webp_pixel_count(file.getvalue()) == 301 * 77


@pytest.fixture
def parquet_bucket(tmp_path, monkeypatch):
    """A bucket with a Parquet file of 80 records of 10 kB, in two row groups. Also returns the records."""
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    bucket = Bucket(tmp_path / "bucket", monkeypatch)
    records = [bytes([n]) * 10_000 for n in range(80)]
    columns = {
        "image": [{"bytes": each, "path": ""} for each in records],
        "label": ["cat"] * 40 + ["dog"] * 40,
    }
    parquet.write_table(pyarrow.table(columns), bucket.root / "data.parquet", row_group_size=50)
    return bucket, records


def test_a_lost_connection_is_not_a_broken_parquet_file(parquet_bucket):
    bucket, records = parquet_bucket
    bucket.fail = lambda method, path: OSError("Forbidden") if method == "get_file" else None
    with pytest.raises(StorageError, match="Forbidden"):
        open_dataset(str(bucket.root))
    bucket.fail = lambda method, path: None
    listed = open_dataset(str(bucket.root)).splits["all"]
    assert [listed.records[index] for index in range(80)] == records


def test_parquet_images_are_never_read_as_one_array(parquet_bucket, monkeypatch):
    """Arrow cannot hold over 2 GB in one, which is too much for a test to write."""
    listed = open_dataset(str(parquet_bucket[0].root)).splits["all"]
    for method in "read", "read_row_group":
        monkeypatch.delattr(f"pyarrow.parquet.ParquetFile.{method}")
    assert listed.records[79] == parquet_bucket[1][79]


def test_each_worker_is_budgeted_its_own_copy_of_a_parquet_file(parquet_bucket, monkeypatch):
    listed = open_dataset(str(parquet_bucket[0].root)).splits["all"]
    monkeypatch.setattr(workers, "_WORKER_BYTES", 1)
    monkeypatch.setattr(resources, "cores", lambda: 64)
    monkeypatch.setattr(resources, "memory", lambda: 4_000_000)
    assert workers.affordable_workers(dataclasses.replace(listed, sizes=[(1, 1)]), wanted=32) == 3


def test_tensorflows_errors_count_as_the_storages_when_epath_raises_them():
    unavailable = type("UnavailableError", (Exception,), {"__module__": "tensorflow.python.framework.errors"})
    for caller, expected in ("etils.epath.backend", True), ("a_plugin", False):
        with pytest.raises(unavailable) as raised:
            exec("raise error", {"__name__": caller, "error": unavailable()})
        assert storage.is_storage_error(raised.value) == expected


def test_the_advice_for_parquet_rows_with_several_labels_works(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    labels = ["cat", "cat", "dog", "dog", "cat;dog"]
    parquet.write_table(pyarrow.table({"image": [b"x"] * 5, "label": labels}), tmp_path / "data.parquet")
    with pytest.raises(UserError, match="--skip-multi-label"):
        open_dataset(str(tmp_path))
    listed = open_dataset(str(tmp_path), Layout(skip_multi_label=True)).splits["all"]
    assert (len(listed), listed.classes) == (4, ["cat", "dog"])
