"""The numbers that release 108dbda gave, and how near today's must be."""

import json
import os
import tarfile
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).with_name("format1.tar.xz")

with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("expected.json"))


def cases(names, thorough):
    """The `thorough` ones take more compilation than every run of the tests can afford."""
    assert set(thorough) <= set(names)
    skip = pytest.mark.skipif(not os.environ.get("FSLJAX_TEST_RELEASE"), reason="set FSLJAX_TEST_RELEASE=1")
    return [pytest.param(name, marks=[skip] * (name in thorough)) for name in names]


def assert_same(actual, expected, where="", tolerance=1e-4):
    """Numbers may differ by rounding, and a dict may have gained keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), where
        for key, value in expected.items():
            assert_same(actual[key], value, f"{where}/{key}", tolerance)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_same(ours, theirs, f"{where}/{index}", tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), where
    else:
        assert actual == expected, where


def disagreements(row, other):
    return sum(a != b for a, b in zip(row["predictions"], other["predictions"], strict=True))


def assert_same_rows(actual, expected):
    """Rounding may turn one near tie in a row. It then moves the figures by that one query."""
    flips = [disagreements(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(flips) <= 1, {row["method"]: count for row, count in zip(expected, flips, strict=True)}
    for ours, theirs in zip(actual, expected, strict=True):
        query = 100 / len(theirs["predictions"])
        assert abs(ours["accuracy"] - theirs["accuracy"]) <= query * max(flips) + 1e-4
        moved = {"predictions", "validation_trials"} | (
            {"accuracy", "ci95", "paired"} if any(flips) else set()
        )
        assert_same(ours, {key: value for key, value in theirs.items() if key not in moved}, theirs["method"])
        trials = zip(ours.get("validation_trials", ()), theirs.get("validation_trials", ()), strict=True)
        for our_trial, their_trial in trials:
            assert_same(our_trial["params"], their_trial["params"], "trial")
            assert abs(our_trial["accuracy"] - their_trial["accuracy"]) <= query + 1e-4


def with_blank_unknown(rows):
    """The one change that is meant: the release gave an all-black image a class."""
    blank = {"label": None, "score": 0.0, "status": "unknown", "ranking": [], "nearest": None, "crop": None}
    return [row | blank if row["path"] == "queries/other/black.png" else row for row in rows]
