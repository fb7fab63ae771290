import pathlib

import pytest

from fsljax.cli import main
from tests.report.made_up import cells, edit, make_run


def write(text):
    pathlib.Path("papers.csv").write_text(text, "utf-8")
    return "--published", "papers.csv"


@pytest.mark.parametrize(
    "text",
    [
        'method,1-shot,5-shot,source\nTheirs,99.5 ± 0.4,-,"Doe, 2020"\n',
        "\ufeffTable 1\n\nSource;Method;5-way 1 Shot (%);5 shots;\nDoe, 2020;Theirs;99,5 +/- 0,4;;\n;;;;\n",
        "MODEL\t1shot\t10-shot\tpaper\r\nResNets\t\t\t\r\nTheirs\t99.50%±0.40%\t88\tDoe, 2020\r\n",
    ],
)
def test_a_users_figures_are_marked_and_never_bold_or_compared(text, table):
    make_run("a", shots=(1, 5))
    flags = write(text)
    markdown = table("a", *flags, format="markdown")
    assert cells(markdown)[3:] == [["Theirs (published: Doe, 2020)", "99.50 ± 0.40", "", "", ""]]
    assert markdown.count("**") == 4 and "not measured here" in markdown
    *_, heading, row = table("a", *flags, format="latex").partition("\n\\bottomrule")[0].splitlines()
    assert "Published, not measured here" in heading and "Theirs (Doe, 2020) & 99.50" in row
    record = table("a", *flags)[-1]
    assert (record["accuracy"], record["published_accuracy"], record["published_in"]) == (
        "",
        "99.5",
        "Doe, 2020",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Theirs,60,70\n", "needs a header"),
        ("method,1-shot\nTheirs,0.69\n", "line 2: '0.69' is not an accuracy in %"),
        ("method,1-shot\nTheirs,69,28\n", "line 2: more cells"),
        ("method,1-shot,1-shot ci\nTheirs,69,2\n", "two columns for 1-shot"),
        ("method,5-shot\nTheirs,80\n", "no figure for the shots"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(text, message, capsys):
    make_run("a")
    assert main(["table", "a", *write(text)]) == 1 and message in capsys.readouterr().err


def test_figures_stand_only_beside_their_own_data_set(table, capsys):
    make_run("a"), make_run("b", data="d2", shown="cars")
    assert main(["table", "a", "b", *write("method,1-shot\nTheirs,60\n")]) == 1
    assert "needs a `data` column" in capsys.readouterr().err
    text = table(
        "a", "b", *write("method,1-shot,dataset\nTheirs,60,Cars\nOther,70,dogs\n"), format="markdown"
    )
    birds, cars = text.split("On cars")
    assert "published" not in birds and "60.00" in cars and "70.00" not in cars


def test_shipped_figures_appear_once_whether_recorded_or_asked_for(table, capsys):
    published = {"accuracy": 69.28, "source": "Luo et al. 2021"}
    for seed in range(2):
        make_run(f"s{seed}", seed)
        edit(f"s{seed}/results.json", lambda content: content["results"][0].update(published=published))
    recorded = cells(table("s0", "s1", format="markdown"))
    assert recorded[3:] == [["proto (published: Luo et al. 2021)", "69.28", ""]]
    asked = table("s0", "s1", "--published", "mini-ImageNet", format="markdown")
    assert (asked.count("69.28"), asked.count("68.05"), asked.count("73.57")) == (1, 1, 0)
    assert "Published figures for miniImageNet" in asked
    assert main(["table", "s0", "--published", "cub"]) == 1 and "tieredimagenet" in capsys.readouterr().err
