import numpy as np
import pytest
from scipy import stats

from fsljax.core.errors import UserError
from fsljax.data.episodes import sample_episodes
from fsljax.data.split import split_classes

LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(6), [5, 9, 9, 12, 20, 7]))
CLASSES = list("abcdef")


def draw(**changes):
    return sample_episodes(
        LABELS, CLASSES, **{"way": 3, "shot": 2, "queries": 3, "count": 3000} | changes
    ).indices


def test_episodes_repeat_no_class_or_image():
    for episode in draw(count=500):
        assert len(set(episode.ravel())) == episode.size
        assert (LABELS[episode] == LABELS[episode[:, :1]]).all()
        assert len(set(LABELS[episode[:, 0]])) == 3


def test_every_class_and_image_is_as_likely_in_every_place():
    indices = draw()
    assert stats.chisquare(np.bincount(LABELS[indices[:, 0, 0]])).pvalue > 0.005
    for place in 0, 4:
        counts = np.bincount(indices[..., place].ravel(), minlength=len(LABELS))[LABELS == 4]
        assert stats.chisquare(counts).pvalue > 0.005


def test_episode_n_depends_on_the_seed_and_n_alone():
    np.testing.assert_array_equal(draw(count=300), draw()[:300])
    assert (draw(count=9) != draw(count=9, seed=1)).any() and (draw(count=9) != draw(count=9, repeat=1)).any()


def test_disjoint_episodes_share_no_image():
    indices = draw(disjoint=True, queries=1)
    assert len(indices) >= 4 and len(set(indices.ravel())) == indices.size
    assert (LABELS[indices] == LABELS[indices[..., :1]]).all()


def test_impossible_episodes_are_refused():
    with pytest.raises(UserError, match="6 classes, too few for 7-way"):
        draw(way=7)
    with pytest.raises(UserError, match=r"'a' \(5\), 'f' \(7\)"):
        draw(queries=6)


def test_a_class_split_is_a_seeded_partition():
    classes = [f"c{i}" for i in range(100)]
    first, again, other = (split_classes(classes, 0.16, 0.2, 5, seed, "set") for seed in (0, 0, 1))
    assert [len(part) for part in first.values()] == [64, 16, 20]
    assert set().union(*first.values()) == set(classes) and first == again != other
    with pytest.raises(UserError, match="set has 11 classes"):
        split_classes(classes[:11], 0.16, 0.2, 5, 0, "set")
