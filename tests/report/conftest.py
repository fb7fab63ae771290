import csv
import io

import pytest

from fsljax.cli import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(capsys):
    def run(*paths, format="csv"):
        assert main(["table", *paths, "--format", format]) == 0
        text = capsys.readouterr().out
        return list(csv.DictReader(io.StringIO(text))) if format == "csv" else text

    return run
