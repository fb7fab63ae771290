import base64
import json
import os
import pathlib

import pytest
from matplotlib.figure import Figure

from fsljax.cli import main
from tests.report.made_up import make_run
from tests.report.test_run_report import Page


def log(folder, losses):
    lines = [{"stage": "train", "step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    pathlib.Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def runs():
    """Two seeds of one recipe, and an unfinished run of another."""
    for folder, seed, steps in ("a", 0, "3"), ("b", 1, "3"), ("c", 0, "9"):
        make_run(folder, seed, changes={"train.steps": steps})
        log(folder, [seed + int(steps), 1])
    os.remove("c/results.json")
    return ["a", "b", "c"]


def test_several_runs_share_one_plot_with_a_colour_for_each_recipe(runs, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or save(self, *a, **k))
    assert main(["report", *runs, "--curves", "curves.pdf", "--name", r"c=_$\bad$"]) == 0
    assert pathlib.Path("curves.pdf").read_bytes().startswith(b"%PDF") and not os.path.exists("report.html")
    ((axes,),) = [figure.axes for figure in figures]
    drawn = [(line.get_color(), list(line.get_ydata())) for line in axes.lines]
    assert drawn == [("C0", [3, 1]), ("C0", [4, 1]), ("C1", [9, 1])]
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == [
        "steps=3 (2 seeds)",
        r"_$\bad$",
    ]


def test_the_page_of_several_runs_has_their_table_and_curves(runs):
    assert main(["report", *runs, "--name", "b=Short", "--name", "proto=Prototypes"]) == 0
    page = Page(pathlib.Path("report.html"))
    assert [row[0] for row in page.rows] == ["method", "Prototypes", "euclidean"]
    assert "with Short" in page.text and "2 seeds" in page.text and "c is unfinished" in page.text
    (figure,) = page.sources
    assert b"Short (2 seeds)" in base64.b64decode(figure.partition(",")[2])


@pytest.mark.parametrize("name", ["curves.pdf", "curves.PNG", "curves.svg"])
def test_a_figure_replaces_only_an_earlier_figure(name, runs, capsys):
    assert [main(["report", "a", "--curves", name]) for _ in range(2)] == [0, 0]
    pathlib.Path(name).write_text("mine")
    assert main(["report", "a", "--curves", name]) == 1 and "exists" in capsys.readouterr().err
    assert pathlib.Path(name).read_text() == "mine"
