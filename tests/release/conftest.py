import functools
import tarfile

import pytest

from tests.release.stored import FORMAT_1


def unpack(release, folder):
    with tarfile.open(release.archive) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def release():
    """A test runs among the files of format 1, unless it is parametrised with `release`."""
    return FORMAT_1


@pytest.fixture(scope="session")
def release_files(tmp_path_factory):
    """Gives a function that returns the folder of a release's files, which it unpacks once."""
    return functools.cache(lambda release: unpack(release, tmp_path_factory.mktemp(release.name)))


@pytest.fixture(autouse=True)
def among_release_files(release, release_files, monkeypatch):
    monkeypatch.chdir(release_files(release))


@pytest.fixture
def own_copy(release, among_release_files, tmp_path, monkeypatch):
    """Gives a test that changes the files a copy of its own."""
    monkeypatch.chdir(unpack(release, tmp_path))
