"""On the same features and seed, each method predicts what it did in release 108dbda."""

import itertools

import pytest

from tests.release import probes
from tests.release.stored import EXPECTED, assert_same_rows, cases, disagreements

ROWS = EXPECTED["methods"]
ALWAYS = {"proto 3", "euclidean 3", "logistic 3", "simpleshot 3", "tcpr 3", "soc 1", "soc@reference 3"}


@pytest.mark.parametrize("case", cases(ROWS, thorough=set(ROWS) - ALWAYS))
def test_predictions_and_params_are_unchanged(case):
    assert_same_rows([probes.method_row(*case.split())], [ROWS[case]])


def test_the_features_tell_the_methods_apart():
    """`auto` ends as one of the others, and at 1-shot several classifiers are the same rule."""
    rows = [row for row in ROWS.values() if row["shot"] == 3 and "validation_trials" not in row]
    pairs = [(a, b) for a, b in itertools.combinations(rows, 2) if a["params"] != b["params"]]
    assert min(disagreements(*pair) for pair in pairs) > 2
