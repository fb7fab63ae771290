"""Tests that a sweep's folder stands for the runs in it."""

from pathlib import Path

from fsljax.core.run_files import expand_sweeps
from tests.report.made_up import make_run


def test_a_table_of_a_sweeps_folder_is_that_of_its_runs(table):
    Path("study/figures").mkdir(parents=True)
    Path("study/notes.txt").write_text("not a run", encoding="utf-8")
    make_run("study/a", 0), make_run("study/b", 1)
    records = table("study")
    assert records == table("study/a", "study/b") and records[0]["training_seeds"] == "2"


def test_an_unfinished_run_of_a_sweep_is_left_out_with_a_warning(caplog):
    make_run("study/a", 0), make_run("study/b", 1)
    Path("study/b/results.json").unlink()
    assert [Path(run).name for run in expand_sweeps(["study"], only_finished=True)] == ["a"]
    assert "b has no results yet" in caplog.text
    assert len(expand_sweeps(["study"])) == 2


def test_a_run_a_file_and_a_missing_path_stay_as_they_are():
    make_run("a"), make_run("a/inner")
    paths = ["a", "a/results.json", "nowhere"]
    assert expand_sweeps(paths) == paths
