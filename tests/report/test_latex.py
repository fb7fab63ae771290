import pathlib
import re
import shutil
import subprocess

import pytest

from fsljax.report.table.latex import as_latex
from fsljax.report.table.model import Estimate, ResultsTable, TableRow
from tests.report.made_up import make_run

HOSTILE = "[x] 50% \\input{x} & $a_b$ #1 ~^<>|\"`' !` -- é ñ ß Ångström \u03b1=β ねこ 🐈 \x07 \udcff"
LONG = [
    "W" * 90,
    "m@" * 30,
    "facebook/dinov2-with-registers-large_finetuned:learning_rate=0.001",
    "a b " * 60,
]


def made_up(names, shots, differences):
    """Returns a table with the widest figures that can occur."""
    figures = [Estimate(100, 158.83, best=True, mark="a"), Estimate(-100, 158.83, signed=True, mark="b")]
    rows = [TableRow(list(own), [figures if differences else figures[:1]] * shots) for own in names]
    return ResultsTable(
        caption=" ".join([HOSTILE, *LONG]),
        name_titles=["backbone", "method"][: len(names[0])],
        shots=[f"{10**shot}-shot" for shot in range(shots)],
        difference_title="vs first" if differences else None,
        measured=rows,
        published=rows[:1],
        notes=[HOSTILE, *LONG],
    )


def test_a_table_has_booktabs_rules_one_caption_and_the_best_in_bold(table):
    means = sum(make_run(f"s{seed}", seed).mean(1) for seed in range(3)) / 3
    latex = table("s0", "s1", "s2", format="latex")
    assert re.findall(r"\\(top|mid|bottom)rule", latex) == ["top", "mid", "bottom"] and "hline" not in latex
    assert re.findall(r"\\textbf\{(.*?)\}", latex) == [f"{means.max():.2f}"]
    assert (latex.count("3 seeds"), latex.count("2-way")) == (1, 1)


def test_a_table_that_is_split_keeps_every_figure_once():
    rows = [
        TableRow([f"row {row}"], [[Estimate(row + shot / 100, None)] for shot in range(20)])
        for row in range(50)
    ]
    shots = [f"{shot}-shot" for shot in range(20)]
    latex = as_latex([ResultsTable("Caption.", ["method"], shots, None, rows, [], ["Note."])])
    assert sorted(map(float, re.findall(r"& (\d+\.\d\d)", latex))) == pytest.approx(
        [row + shot / 100 for row in range(50) for shot in range(20)]
    )
    assert latex.count(r"\begin{table}") > 2 and (latex.count("Caption."), latex.count("Note.")) == (1, 1)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("size", ["10pt", "12pt"])
def test_pdflatex_compiles_tables_with_no_overfull_box_at_16_cm(size, table):
    if subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True, check=False).returncode:
        pytest.skip("booktabs is not installed")
    make_run("a", name=HOSTILE[:-1], shown=HOSTILE[:-1], shots=(1, 2, 5, 10, 20))
    make_run("b", name=LONG[2], methods=["crops:7:min_area=0.7+tcpr:k=5000+soc"], shots=(1, 5))
    names = [HOSTILE, *LONG, "", "proto"]
    tables = [
        made_up(rows, shots, differences)
        for rows in ([[name] for name in names], list(zip(names, names[::-1], strict=True)), [["W" * 12]])
        for shots, differences in ((1, True), (2, True), (7, True), (7, False))
    ]
    body = "\n\\clearpage\n".join([table("a", "b", format="latex"), *(as_latex([own]) for own in tables)])
    preamble = rf"\documentclass[{size}]{{article}}\usepackage{{booktabs}}\setlength{{\textwidth}}{{16cm}}"
    pathlib.Path("paper.tex").write_text(f"{preamble}\\begin{{document}}\n{body}\n\\end{{document}}", "ascii")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-2000:]
    log = pathlib.Path("paper.log").read_text("latin1")
    assert not re.findall("Overfull.*|Missing character.*|.*Float too large.*", log)
