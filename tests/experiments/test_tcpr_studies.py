"""The studies that need only features."""

import numpy as np
import pytest

from experiments.centroid_distance import gaussian_tasks
from fsljax.core.errors import UserError


def test_centroid_distance(study, skewed):
    real, shots, gaps, gains = study("centroid_distance", *skewed, "--pairs", "2", "--tasks", "400")
    assert min(real["after TCPR"]) > np.mean(real["before TCPR"])
    expected = np.subtract(real["after TCPR"], real["before TCPR"])
    assert gains["after vs before"] == pytest.approx(expected, abs=0.11)
    assert shots["1-shot"][0] < shots["1-shot"][-1] - 5
    assert shots["10-shot"] == pytest.approx([84.1] * 5, abs=2.5)  # Φ(1) is the best possible.
    assert min(gaps["a=3"]) > 95


def test_gaussian_tasks_equal_sampled_ones():
    rng, means = np.random.default_rng(0), np.array([[-1, 0], [1, 0]])
    prototypes = (means + rng.normal(size=(20_000, 3, 2, 2))).mean(1)
    queries = means + rng.normal(size=(20_000, 2, 2))
    right = np.linalg.norm(queries[:, :, None] - prototypes[:, None], axis=-1).argmin(-1) == [0, 1]
    distance, accuracy = gaussian_tasks(1, 3, 20_000, rng)
    assert accuracy.mean() == pytest.approx(100 * right.mean(), abs=0.7)
    assert distance.mean() == pytest.approx(np.linalg.norm(prototypes, axis=-1).mean(), abs=0.02)


def test_pca(study, skewed):
    measures, skew = study("pca", *skewed)
    centroids, gap, _ = measures.values()
    assert min(centroids[:2]) > 0.9
    assert gap[1] > 2 * gap[0]
    assert skew["novel"] > skew["base"]


def test_class_centres(study, skewed):
    (cosines,) = study("class_centres", *skewed)
    assert cosines["before TCPR"][0] > 0.85 and abs(cosines["after TCPR"][0]) < 0.3


def test_cross_domain_k_sweep_and_ways_shots_agree(study, skewed):
    accuracies, differences = study("cross_domain", *skewed, "--targets", skewed[3])
    assert differences["tcpr vs head"][0] > 10
    assert accuracies["head"][0] != accuracies["head"][1]
    (sweep,) = study("k_sweep", *skewed)
    assert sweep["without TCPR"][0] == accuracies["head"][0]
    assert sweep["k=32"][0] > sweep["k=120"][0]
    assert sweep[f"k={sweep['best k'][0]:.0f}"] == max(row for name, row in sweep.items() if "k=" in name)
    grid, gains = study("ways_shots", *skewed, "--ways", "3", "--shots", "1")
    assert gains["3-way + TCPR vs 3-way"][0] == differences["tcpr vs head"][0]
    assert grid["3-way"][0] == accuracies["head"][0]


def test_k_and_the_authors_variant_reach_the_tables(study, skewed):
    accuracies, differences = study("cross_domain", *skewed, "--k", "120")
    assert differences["tcpr:k=120 vs head"] == study("k_sweep", *skewed)[0]["k=120"]
    grid, _ = study("ways_shots", *skewed, "--ways", "3", "--shots", "1", "--k", "120", "--reference")
    assert grid["3-way + TCPR"] == accuracies["tcpr:k=120@reference"] != accuracies["tcpr:k=120"]
    assert grid["3-way"] == accuracies["head@reference"]


def test_features_without_a_bank_are_refused(study, skewed):
    with pytest.raises(UserError, match="Give a --base"):
        study("pca", *skewed[:2])
