"""Labelling with a classifier that knows its classes by name, with the small models of test_names.py."""

import pytest

from fsljax import Classifier
from fsljax.classifier.labelling import Labelling
from tests.classifier import test_names
from tests.classifier.test_names import COLOURS, labels

models, embedded = test_names.models, test_names.embedded


@pytest.mark.parametrize("level", ["fast", "best"])
def test_labelling_starts_from_names_alone(folders, embedded, monkeypatch, level):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folders / "cache"))
    labelling = Labelling("queries", "labels.csv", Classifier(quality=level, classes=COLOURS))
    assert sorted(answer.guess for answer in labelling.suggest()) == COLOURS
    assert labelling.gallery("red", labelled=True) == []
    labelling.label({0: "blue", 1: "green"})
    assert [answer.guess for answer in labelling.suggest() if answer.photo == 3] == ["white"]
    assert [answer.label for answer in labelling.predictions()] == labels(labelling.classifier()) == COLOURS
