import jax
import numpy as np
import pytest

from fsljax.methods import cosine_head_scores, damped_sgd

KEY = jax.random.key(0)
shuffles = jax.jit(damped_sgd.shuffles, static_argnums=2)


def episode(shot, dim):
    rng = np.random.default_rng(0)
    return np.abs(rng.normal(size=(5, shot, dim))) / dim**0.5, rng.normal(size=(6, dim))


def pytorch_scores(support, query, normalize_input=True):
    """The released recipe in float64, from the start and the batch order that KEY gives."""
    torch = pytest.importorskip("torch")
    unit = torch.nn.functional.normalize
    way, shot, dim = support.shape
    start_key, order_key = jax.random.split(KEY)
    start = np.array(jax.random.uniform(start_key, (way, dim), minval=-1), float) / dim**0.5
    x, query = torch.tensor(support).flatten(0, 1), torch.tensor(query)
    if normalize_input:
        x, query = unit(x), unit(query)
    weights = torch.tensor(start, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.01, momentum=0.9, dampening=0.9, weight_decay=1e-3)
    for order in np.array(shuffles(order_key, np.ones(way * shot, bool), 100), np.int64):
        for batch in torch.tensor(order).split(4):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(5 * x[batch] @ unit(weights).T, batch // shot).backward()
            optimizer.step()
    return (5 * query @ unit(weights).T).detach().numpy()


@pytest.mark.parametrize(
    ("shot", "dim", "normalize_input"),
    [(5, 640, True), (1, 11, False), (3, 8, True)],  # a small span, one that nearly fills the space, none
)
def test_training_follows_pytorch(shot, dim, normalize_input):
    support, query = episode(shot, dim)
    expected = pytorch_scores(support, query, normalize_input)
    found = cosine_head_scores(support, query, KEY, normalize_input=normalize_input)
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_repeated_and_zero_features_train_as_in_pytorch(noise):
    support, query = episode(5, 640)
    support[:3] = support[0, 0] + noise * support[:3]
    support[3, 0] = 0
    expected = pytorch_scores(support, query)
    found = cosine_head_scores(support, query, KEY, normalize_input=True)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_shuffles_are_uniform_permutations_with_the_padding_last():
    real = np.array([1, 0, 1, 1, 0, 1], bool)
    orders = np.asarray(shuffles(KEY, real, 4800))
    assert (np.sort(orders[:, :4]) == [0, 2, 3, 5]).all()
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 24
    assert 150 < counts.min() <= counts.max() < 250
