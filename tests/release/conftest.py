import tarfile

import pytest

from tests.release.stored import ARCHIVE


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def release_files(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def among_release_files(release_files, monkeypatch):
    monkeypatch.chdir(release_files)


@pytest.fixture
def own_copy(among_release_files, tmp_path, monkeypatch):
    """For a test that changes the files."""
    monkeypatch.chdir(unpack(tmp_path))
