import tarfile

import pytest

from tests.release.stored import ARCHIVE


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    """Each test works in its own copy of the release's files."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
