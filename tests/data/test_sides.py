"""Episodes keep a group of near copies on one side."""

import itertools
import logging
import re

import numpy as np
import pytest

from fsljax.core.errors import UserError
from fsljax.data.episodes import Sampler, sample_episodes
from fsljax.data.uneven_episodes import sample_imbalanced, sample_variable

SHAPE = {"way": 3, "shot": 2, "queries": 3}
KINDS = {
    "balanced": lambda *data, **more: sample_episodes(*data, **SHAPE, **more),
    "imbalanced": lambda *data, **more: sample_imbalanced(*data, **SHAPE, **more),
    "variable": sample_variable,
}


def grouped(*classes):
    """Returns the labels, the class names and the groups, given the sizes of each class's groups."""
    sizes = [size for sizes in classes for size in sizes]
    labels = np.arange(len(classes)).repeat([sum(sizes) for sizes in classes])
    return labels, [f"c{n}" for n in range(len(classes))], np.arange(len(sizes)).repeat(sizes)


def sides_of(episodes):
    return [
        (
            episodes.support[n][episodes.support_labels[n] >= 0].tolist(),
            episodes.query[n][labels >= 0].tolist(),
        )
        for n, labels in enumerate(episodes.query_labels)
    ]


def leaks(groups, support, query):
    return bool(set(groups[support]) & set(groups[query]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_only_the_episodes_with_a_group_on_both_sides_change(kind, seed):
    rng = np.random.default_rng(seed)
    labels, classes, groups = grouped(*([*rng.integers(1, 5, 2), *[1] * n] for n in (9, 12, 20, 60, 8, 15)))
    before, after = (KINDS[kind](labels, classes, count=60, seed=seed, groups=g) for g in (None, groups))
    leaked = [leaks(groups, *episode) for episode in sides_of(before)]
    assert any(leaked) and [a != b for a, b in zip(sides_of(before), sides_of(after), strict=True)] == leaked
    for n, (support, query) in enumerate(sides_of(after)):
        assert not leaks(groups, support, query) and len({*support, *query}) == len(support + query)
        rows = [*after.support_labels[n, : len(support)], *after.query_labels[n, : len(query)]]
        assert len(set(zip(rows, labels[support + query], strict=True))) == len(set(rows))
        assert set(labels[support]) == set(labels[sides_of(before)[n][0]])
    assert sides_of(KINDS[kind](labels, classes, count=5, seed=seed, groups=groups)) == sides_of(after)[:5]


def test_a_class_is_refused_only_if_no_division_works_and_the_advice_works():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(150):
        sizes = rng.integers(1, 7, rng.integers(2, 6)).tolist()
        if max(sizes) > 0.75 * sum(sizes):
            continue
        shot = int(rng.integers(1, sum(sizes)))
        queries = max(sum(sizes) - shot - int(rng.integers(3)), 1)
        totals = [
            sum(itertools.compress(sizes, mask)) for mask in itertools.product([0, 1], repeat=len(sizes))
        ]
        labels, classes, groups = grouped(sizes)
        asked = {"way": 1, "count": 8, "groups": groups}
        if not any(shot <= total <= sum(sizes) - queries for total in totals):
            with pytest.raises(UserError, match=rf"Near copies.*'c0' \({sum(sizes)} images in") as caught:
                sample_episodes(labels, classes, shot=shot, queries=queries, **asked)
            advice = dict(re.findall(r"--(shot|queries) (\d+)", str(caught.value)))
            shot, queries, refused = int(advice.get("shot", shot)), int(advice["queries"]), refused + 1
        episodes = sides_of(sample_episodes(labels, classes, shot=shot, queries=queries, **asked))
        assert len(episodes) == 8 and not any(leaks(groups, *episode) for episode in episodes)
    assert refused > 10


def test_a_support_that_is_drawn_again_still_spreads_over_the_clips():
    labels, classes, groups = grouped([10] * 40)
    episodes = sample_episodes(labels, classes, way=1, shot=5, queries=15, count=200, groups=groups)
    assert np.mean([len(set(groups[support])) for support in episodes.support]) > 4.5


def test_a_picture_in_two_classes_stays_on_one_side():
    labels, classes, groups = grouped([1] * 5, [1] * 5, [1] * 5)
    groups[5] = groups[0]
    episodes = sample_episodes(labels, classes, **SHAPE, count=100, groups=groups)
    assert not any(leaks(groups, *episode) for episode in sides_of(episodes))


def test_a_class_of_one_clip_is_cut_into_stretches_with_a_warning(caplog):
    labels, classes, groups = grouped([20], [10, 10])
    episodes = sample_episodes(labels, classes, way=2, shot=5, queries=5, count=30, groups=groups)
    assert not any(leaks(np.arange(40) // 10, *episode) for episode in sides_of(episodes))
    with caplog.at_level(logging.WARNING):
        Sampler(labels, classes, 2, 10, "the data").sides(groups, 5).announce()
    assert "one clip: 'c0'." in caplog.text


def test_disjoint_episodes_keep_groups_on_one_side_or_say_why_they_cannot():
    labels, classes, groups = grouped(*[[2] * 6] * 6)
    episodes = sample_episodes(labels, classes, **SHAPE, count=99, disjoint=True, groups=groups)
    assert len(np.unique(episodes.indices)) == episodes.indices.size >= 45
    assert not any(leaks(groups, *episode) for episode in sides_of(episodes))
    labels, classes, groups = grouped(*[[30] * 4] * 3)
    for seed in range(5):  # Many episodes are ruled out, and later ones take their place.
        assert (
            len(sample_episodes(labels, classes, **SHAPE, count=2, seed=seed, disjoint=True, groups=groups))
            == 2
        )
    labels, classes, groups = grouped(*[[40, 40]] * 3)
    with pytest.raises(UserError, match="Leave out --disjoint"):
        sample_episodes(labels, classes, way=3, shot=1, queries=19, count=9, disjoint=True, groups=groups)
