"""Holds the numbers that earlier releases gave, and says how near today's must be."""

import json
import os
import tarfile
from pathlib import Path

import pytest

THOROUGH = pytest.mark.skipif(not os.environ.get("FSLJAX_TEST_RELEASE"), reason="set FSLJAX_TEST_RELEASE=1")


class Release:
    """Gives the archive of one stored format, and the numbers that its release gave for the files in it."""

    def __init__(self, name):
        self.name, self.archive = name, Path(__file__).with_name(f"{name}.tar.xz")
        with tarfile.open(self.archive) as archive:
            self.expected = json.load(archive.extractfile("expected.json"))
            folders = [member.name for member in archive if member.isdir() and "/" not in member.name]
        self.expected["stopped"] = [folder for folder in folders if folder.startswith("stopped-")]


FORMAT_1, FORMAT_2 = RELEASES = Release("format1"), Release("format2")
# Format 1 also records the documented names and each method's predictions, for the tests that need no other.
ARCHIVE, EXPECTED = FORMAT_1.archive, FORMAT_1.expected
# These two sections have been recorded in this form since format 2.
EXPECTED["shards"] = {}
EXPECTED["edits"] = {"proto": {"review": EXPECTED["review"], "edited": EXPECTED["edited"]}}

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def cases(names, thorough):
    """The `thorough` ones take more compilation than every run of the tests can afford."""
    assert set(thorough) <= set(names)
    return [pytest.param(name, marks=[THOROUGH] if name in thorough else []) for name in names]


def each_stored(section, thorough=()):
    """Runs a test for each `release`, and for each `name` in this section of that release's numbers."""
    pairs = [(release, name) for release in RELEASES for name in release.expected[section]]
    assert set(thorough) <= {name for _, name in pairs}
    params = [
        pytest.param(release, name, id=f"{release.name}-{name}", marks=[THOROUGH] if name in thorough else [])
        for release, name in pairs
    ]
    return pytest.mark.parametrize(("release", "name"), params)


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
    """Applies the one intended change: release 108dbda gave an all-black image a class."""
    blank = {"label": None, "score": 0.0, "status": "unknown", "ranking": [], "nearest": None, "crop": None}
    return [row | blank if row["path"] == "queries/other/black.png" else row for row in rows]
