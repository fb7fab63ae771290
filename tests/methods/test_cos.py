import jax
import numpy as np
import pytest

from fsljax.methods.cos import foreground_distances, foreground_scores, fusion_probabilities

KEY = jax.random.key(0)

# The cluster of each crop. Cluster 0 is in all ten images, 1 in five, 2 in three and 3 in two.
GROUPS = np.array([[0, 1, 1]] * 5 + [[2, 0, 2]] * 3 + [[3, 3, 0]] * 2)
# Clusters 0 to 3 are in four, three, two and one of the images.
SCATTERED = np.repeat([0, 0, 0, 0, 1, 1, 1, 2, 2, 3], 3).reshape(10, 3)


def crops(groups, seed=0):
    """Features in clusters so plain that the answer needs no k-means, at arbitrary lengths."""
    rng = np.random.default_rng(seed)
    directions = np.eye(8)[groups] + 0.03 * rng.normal(size=(*groups.shape, 8))
    return directions * rng.uniform(0.1, 10, (*groups.shape, 1))


def distances_to(features, groups, kept):
    features = features / np.linalg.norm(features, axis=-1, keepdims=True)
    return np.min([np.linalg.norm(features - features[groups == c].mean(0), axis=-1) for c in kept], axis=0)


def expected_scores(features, groups, kept):
    distances = distances_to(features, groups, kept)
    return 1 - distances / distances.max()


@pytest.mark.parametrize(
    ("groups", "gamma", "kept"),
    [(GROUPS, 0.5, [0, 1]), (GROUPS, 0.3, [0, 1, 2]), (GROUPS, 0.6, [0]), (SCATTERED, 0.5, [0])],
)
def test_scores_follow_the_equations(groups, gamma, kept):
    features = crops(groups)
    scores = foreground_scores(features, KEY, clusters=4, gamma=gamma)
    np.testing.assert_allclose(scores, expected_scores(features, groups, kept), atol=1e-5)
    assert 0 <= scores.min() <= scores.max() <= 1


@pytest.mark.parametrize(("gamma", "kept"), [(0.5, [0]), (0.3, [0, 1])])
def test_strict_coverage_drops_a_cluster_on_the_threshold(gamma, kept):
    features = crops(GROUPS)
    to_kept, to_any = foreground_distances(features, KEY, clusters=4, gamma=gamma, strict=True)
    np.testing.assert_allclose(to_kept, distances_to(features, GROUPS, kept), atol=1e-5)
    np.testing.assert_allclose(to_any, distances_to(features, GROUPS, range(4)), atol=1e-5)


def test_padded_classes_can_be_mapped():
    masks = np.array([np.arange(16) < 10, np.arange(16) >= 6, np.zeros(16, bool)])
    classes = np.full((3, 16, 3, 8), np.nan)
    classes[masks] = np.concatenate([crops(GROUPS), crops(SCATTERED)])
    score = jax.jit(jax.vmap(lambda x, mask: foreground_scores(x, KEY, clusters=4, mask=mask)))
    scores = score(classes, masks)
    expected = [expected_scores(crops(g), g, kept) for g, kept in [(GROUPS, [0, 1]), (SCATTERED, [0])]]
    np.testing.assert_allclose(scores[masks], np.concatenate(expected), atol=1e-5)
    assert (scores[~masks] == 0).all()


def test_identical_crops_are_all_foreground():
    features = np.broadcast_to(np.random.default_rng(0).normal(size=8), (10, 3, 8))
    np.testing.assert_array_equal(foreground_scores(features, KEY, clusters=4, gamma=0.5), 1)


def test_fusion_shares_the_best_score_among_the_crops():
    scores = np.array([[0.8, 0.6, 0.2], [0.0, 0.0, 0.0], [-0.1, -0.2, -0.3], [0.5, -0.5, 0.0]])
    expected = [[0.4, 0.3, 0.1], [0, 0, 0], [0, 0, 0], [0.5, 0, 0]]
    np.testing.assert_allclose(fusion_probabilities(scores), expected, atol=1e-6)
