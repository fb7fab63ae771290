import jax
import numpy as np

from fsljax.methods.pseudo_labels import pseudo_labels, whitened_cosines


def whitened(x):
    x = x - x.mean(0)
    ridge = (0.7 + 0.002 * len(x)) * np.square(x).sum(1).mean()
    values, vectors = np.linalg.eigh(x.T @ x + ridge * np.eye(x.shape[1]))
    x = x @ vectors / np.sqrt(values)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def test_the_cosines_are_those_of_whitened_vectors_and_padding_has_none():
    x = np.random.default_rng(0).normal(size=(12, 7)) * np.arange(1, 8) + 3
    real = np.arange(12) % 4 > 0
    found = np.asarray(jax.jit(whitened_cosines)((x @ x.T).astype(np.float32), real))
    np.testing.assert_allclose(found[real][:, real], whitened(x[real]) @ whitened(x[real]).T, atol=1e-4)
    assert not found[~real].any()


def test_the_pseudo_labels_are_those_of_a_loop():
    rng = np.random.default_rng(0)
    classes = np.r_[0, 1, 2, rng.integers(4, size=57)]  # The fourth class has no labelled row.
    x = whitened(rng.normal(size=(4, 30))[classes] + 0.8 * rng.normal(size=(60, 30)))
    prior = rng.normal(size=(60, 3)) + 3 * np.eye(4)[classes, :3]
    spread = np.sqrt(np.mean([(x[i] @ x[j]) ** 2 for i in range(60) for j in range(60) if i != j]))
    probabilities = np.zeros((60, 3))
    for _ in range(8):
        weights = np.r_[np.eye(3), probabilities[3:] / 2]
        for row in range(3, 60):
            sums = np.delete(weights, row, 0).T @ np.delete(x, row, 0)
            cosines = sums @ x[row] / np.linalg.norm(sums, axis=1)
            odds = np.exp(cosines / spread + (prior[row] - prior[row].max()) / 2)
            probabilities[row] = odds / (odds.sum() + np.exp(2))
    expected = np.where(probabilities.max(1) > 0.5, probabilities.argmax(1), -1)
    assert set(expected[3:]) == {-1, 0, 1, 2}

    labels = np.r_[0, 1, 2, [-1] * 57]
    found = jax.jit(pseudo_labels)((x @ x.T).astype(np.float32), labels, labels < 0, prior.astype(np.float32))
    np.testing.assert_array_equal(found, expected)
