import numpy as np
import pytest

from experiments import pile


@pytest.mark.parametrize("skewed", [False, True])
def test_a_task_tests_on_photos_that_it_has_not_seen(skewed):
    labels, sides = np.tile(np.repeat(np.arange(8), 10), 2), np.repeat([0, 1], 80)
    support, unlabelled, test = pile.draw(pile.Domain("made up", None, labels, sides), 5, skewed, seed=0)
    assert len({*support, *unlabelled, *test}) == len(support) + len(unlabelled) + len(test)
    assert not sides[support].any()
    assert sides[test].all()
    assert set(labels[test]) == set(labels[support])
    assert len(set(labels[support])) == (6 if skewed else 8)
