"""The answer `unknown` in the scikit-learn estimator, and the guesses in the CSV."""

import csv
from pathlib import Path

import pytest
from sklearn.base import clone

from fsljax import Classifier, Layout
from fsljax.cli import main
from fsljax.sklearn import FewShotClassifier

QUERIES = ["queries/green.png", "queries/white.png"]


def fit(estimator, blue, green):
    paths = sorted(Path("support").glob("*/*"))
    names = {"blue": blue, "green": green, "red": blue * 2}
    return clone(estimator).fit(paths, [names[path.parent.name] for path in paths])


@pytest.mark.parametrize(
    ("labels", "given", "expected"),
    [((10, 9), None, -1), (("b", "g"), None, "unknown"), ((10, 9), "other", "other"), ((10, 9), 0, 0)],
)
def test_the_estimator_answers_unknown_and_keeps_the_labels_type(labels, given, expected, tiny, folders):
    estimator = fit(FewShotClassifier(tiny, threshold="auto", unknown_label=given), *labels)
    assert estimator.predict(QUERIES).tolist() == [labels[1], expected]
    assert estimator.predict_proba(QUERIES).shape == (2, 3) and expected not in estimator.classes_.tolist()
    with pytest.raises(ValueError, match="#1"):
        estimator.predict([QUERIES[0], b"no image"])


def test_the_estimator_refuses_a_class_that_reads_as_unknown(tiny, folders):
    assert fit(FewShotClassifier(tiny), 1, -1).predict(QUERIES[:1]).tolist() == [-1]
    with pytest.raises(ValueError, match="unknown_label"):
        fit(FewShotClassifier(tiny, threshold=0.5), 1, -1)


def test_the_csv_keeps_the_guesses_and_reads_back_as_labels(tiny, folders):
    Path("support/green").rename("support/=green")
    Path("answers.csv").write_text("path,label,score,status\na.png,b,1.0,ok\n")
    line = f"predict queries --support support --backbone {tiny} --threshold auto --output answers.csv"
    assert main(line.split()) == main(line.split()) == 0
    with open("answers.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    for row, answer in zip(rows, Classifier(tiny).fit("support").predict("queries"), strict=True):
        best, second = (name.replace("=", "'=") for name, _ in answer.ranking[:2])
        assert (row["guess"], row["runner_up"]) == (best, second)
        assert float(row["runner_up_score"]) == pytest.approx(answer.ranking[1][1], abs=1e-4)
    assert rows[-1]["label"] == "" and rows[-1]["guess"]
    read_back = Classifier(tiny).fit("queries", layout=Layout(labels="answers.csv"))
    assert sorted(name for _, name in read_back.photos) == sorted(
        row["label"].lstrip("'") for row in rows if row["label"]
    )
    Path("answers.csv").write_text("path,label,score,status,notes\na.png,b,1.0,ok,mine\n")
    assert main(line.split()) == 1
