import base64
import collections
import html.parser
import json

import numpy as np
import pytest

import fsljax.training.objectives  # noqa: F401  (The run names its objective.)
from fsljax.cli import main
from fsljax.config import Config, EvalConfig
from fsljax.core import settings, storage
from fsljax.data.episodes import Episodes
from fsljax.evaluation import parse_method, results
from fsljax.evaluation.compare import Outcome
from fsljax.features import Features
from fsljax.report.confusions import Confusions
from fsljax.runs import Run

CLASSES = ["<script>alert(1)</script>", "a & $b$", "ねこ", "never drawn"]


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.sources, self.rows, self.text, self.in_row = set(), [], [], "", False
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_row = True

    def handle_endtag(self, tag):
        self.in_row &= tag != "tr"

    def handle_data(self, data):
        self.text += data
        if self.in_row:
            self.rows[-1][-1] += data


@pytest.fixture
def run(tmp_path):
    """Just begun."""
    config = Config()
    for name, value in {"train.objective": "cosine", "train.steps": "100", "data.path": "scenes"}.items():
        settings.override(config, name, value)
    splits = {"train": {"images": 8, "classes": CLASSES}}
    with Run(tmp_path / "run [1]").claimed(config, {"path": "scenes", "synthetic": True, "splits": splits}):
        return tmp_path / "run [1]"


def add_results(run, stem):
    """Two 2-way episodes. `proto` takes half of the third class for the first; `soc` is always right."""
    episodes = Episodes.of(np.array([[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [0, 1, 2]]]), 1)
    answers = {"proto": [[[0, 0], [0, 1]], [[0, 0], [1, 1]]], "soc": [[[0, 0], [1, 1]]] * 2}
    outcomes = [
        Outcome(parse_method(name), episodes, np.reshape(value, (2, 4))) for name, value in answers.items()
    ]
    source = Features.of(
        np.ones((12, 1, 2)), np.arange(12) // 3, CLASSES, names=list("abcdefghijkl"), name="scenes"
    )
    rows = results.rows(outcomes, EvalConfig(), data="scenes", split="test", synthetic=True)
    storage.write_json(run / f"{stem}.json", {"protocol": {"seed": 0}, "results": rows})
    results.save_episodes(run / f"{stem}-episodes.npz", outcomes, source)


def report(run):
    assert main(["report", str(run)]) == 0
    return Page(run / "report.html")


def test_confusions_match_a_loop():
    rng = np.random.default_rng(0)
    classes = np.stack([rng.permutation(9)[:3] for _ in range(12)])
    predictions = rng.integers(0, 3, (12, 3, 4), np.int16)
    taken, chances = collections.Counter(), collections.Counter()
    for episode, row, query in np.ndindex(predictions.shape):
        taken[classes[episode, row], classes[episode, predictions[episode, row, query]]] += 1
        chances.update((classes[episode, row], other) for other in classes[episode])
    found = Confusions.count(classes, np.tile(np.arange(12) // 4, (12, 1)), predictions.reshape(12, 12))
    expected = [(*pair, taken[pair], chances[pair]) for pair in sorted(chances)]
    assert list(zip(found.true, found.answer, found.taken, found.chances, strict=True)) == expected


def test_a_finished_run_shows_its_figures_with_names_as_text_and_nothing_external(run):
    add_results(run, "results")
    storage.write_bytes(run / "results-soc.png", b"soc sheet")
    storage.write_bytes(run / "cos" / "crops.png", b"cos sheet")
    page = report(run)
    assert ["proto", "87.50 ± 158.83", ""] in page.rows
    assert ["method", "1-shot", "vs proto"] in page.rows
    assert ["soc", "100.00 ± 0.00", "+12.50 ± 158.83"] in page.rows
    assert ["ねこ", "1", "50.0", "100.0 (+50.0)"] in page.rows
    assert ["ねこ", CLASSES[0], "50.0", "1 of 2"] in page.rows
    assert ["3. ねこ", "50", "", "50", ""] in page.rows
    assert "script" not in page.tags
    embedded = [base64.b64decode(source.removeprefix("data:image/png;base64,")) for source in page.sources]
    assert embedded == [b"soc sheet", b"cos sheet"]
    assert "The data is synthetic" in page.text
    assert "unfinished" not in page.text


def test_an_unfinished_run_shows_what_there_is(run):
    assert "Nothing has been logged yet" in report(run).text
    lines = [{"step": 10, "loss": 2.0}, *({"step": n, "validation_accuracy": 70 - n} for n in (10, 20))]
    text = "".join(json.dumps({"stage": "train", **line}) + "\n" for line in lines)
    (run / "metrics.jsonl").write_text(text + '{"stage": "tra')
    page = report(run)
    for expected in "unfinished", "step 20 of 100", "best at step 10, with 60.00%":
        assert expected in page.text
    loss, validation = (base64.b64decode(source.partition(",")[2]) for source in page.sources)
    assert b"Training loss" in loss and b"Validation accuracy" in validation


def test_a_lone_method_has_no_column_of_differences(run):
    add_results(run, "results")
    content = storage.read_json(run / "results.json")
    storage.write_json(run / "results.json", content | {"results": content["results"][:1]})
    rows = report(run).rows
    assert ["method", "1-shot"] in rows and ["proto", "87.50 ± 158.83"] in rows


def test_every_results_file_is_shown_in_order_and_damaged_ones_are_named(run):
    for stem in "results-10", "results-2", "results":
        add_results(run, stem)
    (run / "results-2-episodes.npz").write_text("cut short")
    (run / "results-3.json").write_text("{")
    (run / "metrics.jsonl").write_text("nonsense\n")
    text = report(run).text
    places = [text.index(f"Results: results{number}.json") for number in ("", "-2", "-3", "-10")]
    assert places == sorted(places)
    assert (text.count("Left out"), text.count("87.50"), text.count("By class")) == (3, 3, 2)


def test_output_goes_where_asked_but_replaces_only_a_report(run, tmp_path, capsys):
    assert main(["report", str(run), "--output", str(tmp_path / "new" / "page.html")]) == 0
    assert "synthetic" in Page(tmp_path / "new" / "page.html").text
    (tmp_path / "mine.html").write_text("mine")
    for arguments, message in [
        ([run, "--output", tmp_path / "mine.html"], "is not an fsljax report"),
        ([run, "--output", run / "results.json"], "must end in .html"),
        ([tmp_path / "new"], "There is no run"),
    ]:
        assert main(["report", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "mine.html").read_text() == "mine"
