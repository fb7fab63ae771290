"""Each rival against its paper's equations, written plainly and without padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial.distance import cdist
from scipy.special import softmax

from fsljax.evaluation import parse_method
from fsljax.learners import Resources, Rows, Task
from fsljax.learners.driver import TaskShape, answer
from fsljax.methods.damped_sgd import shuffles
from fsljax.methods.transport import best_flow

# Class 1 is absent, one row lies held out among the others, and the last three queries are padding.
LABELS = np.array([0, 0, -1, 0, 2, 3, 3, -1], np.int32)
PRESENT, REAL, KEY, DIM = [0, 2, 3], np.arange(14) < 11, jax.random.key(3), 16
RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(9, 1, DIM))


def images(classes):
    views = 1 + 0.6 * CENTRES[classes] + 0.7 * RNG.normal(size=(len(classes), 3, DIM))  # Some are negative.
    return Rows.of((views * RNG.uniform(0.5, 2, (len(classes), 1, 1))).astype(np.float32))


SUPPORT, QUERY = images(LABELS), images(RNG.choice(PRESENT, 14))
BANK_LABELS = RNG.permutation(np.repeat([4, 5, 7, 8], [30, 5, 12, 20]))  # More and fewer rows than DIM.
BANK = images(BANK_LABELS).features
S, Q = SUPPORT.features[LABELS >= 0].astype(float), QUERY.features[REAL].astype(float)
Y = np.searchsorted(PRESENT, LABELS[LABELS >= 0])
ONEHOT = np.eye(3)[Y]


def task():
    return Task(SUPPORT, jnp.asarray(LABELS), KEY, QUERY.only(REAL), *TaskShape.of(LABELS[None], 4))


def bound(text):
    return parse_method(text).bind(Resources(BANK, BANK_LABELS, bank_way=9))


def check(text, expected, tolerance=1e-4):
    scores = np.asarray(jax.jit(answer)(bound(text).learner, task()))[REAL]
    assert (scores[:, 1] == -np.inf).all()
    found, expected = (x - x[:, :1] for x in (scores[:, PRESENT], np.asarray(expected)))
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def root(x):
    return np.sign(x) * np.abs(x) ** 0.5


def means(x, weights=ONEHOT):
    return weights.T @ x / weights.sum(0)[:, None]


def squared(x, y):
    return cdist(x, y, "sqeuclidean")


def test_nearest():
    check("nearest", [[-squared([q], unit(S)[c == Y]).min() for c in range(3)] for q in unit(Q)])


@pytest.mark.parametrize("scale", [1, 300])
def test_matching(scale):
    check(f"matching:scale={scale}", np.log(softmax(scale * unit(Q) @ unit(S).T, 1) @ ONEHOT))


def test_meta_baseline_averages_before_it_normalises():
    check("meta-baseline", unit(Q) @ unit(means(S)).T)


def test_soft_kmeans():
    s, q = unit(S), unit(Q)
    centres = means(s)
    for _ in range(2):
        centres = means(np.vstack([s, q]), np.vstack([ONEHOT, softmax(-10 * squared(q, centres), 1)]))
    check("soft-kmeans:steps=2", -10 * squared(q, centres))


def rectified():
    s = unit(S)
    q, basic, prototypes = unit(Q) + s.mean(0) - unit(Q).mean(0), unit(means(s)), []
    for c in range(3):
        members = np.vstack([s[c == Y], q[(q @ basic.T).argmax(1) == c]])
        prototypes.append(softmax(10 * unit(members) @ basic[c]) @ members)
    return q, np.array(prototypes)


def test_bd_cspn():
    q, prototypes = rectified()
    check("bd-cspn", unit(q) @ unit(prototypes).T)


@pytest.mark.parametrize(("rectify", "neighbours"), [(True, 2), (False, 20)])
def test_laplacianshot(rectify, neighbours):
    q, prototypes = rectified() if rectify else (unit(Q), means(unit(S)))
    graph, unary = np.zeros((len(q), len(q))), squared(q, prototypes)
    for i, distances in enumerate(squared(q, q)):
        graph[i, np.argsort(distances)[1 : neighbours + 1]] = 1
    y = softmax(-unary, 1)
    for _ in range(20):
        y = softmax(-unary + 0.3 * graph @ y, 1)
    check(f"laplacianshot:weight=0.3:rectify={rectify}:neighbours={neighbours}", np.log(y))


def test_pt_map():
    s, q = (unit(x - x.mean(0)) for x in (unit(root(S + 1e-6)), unit(root(Q + 1e-6))))

    def transport(centres):
        plan = np.exp(-10 * squared(q, centres))
        for _ in range(2000):
            plan *= len(q) / 3 / plan.sum(0)
            plan /= plan.sum(1, keepdims=True)
        return plan

    centres = means(s)
    for _ in range(5):
        centres += 0.2 * (means(np.vstack([s, q]), np.vstack([ONEHOT, transport(centres)])) - centres)
    check("pt-map:steps=5", np.log(transport(centres)), 2e-3)


def test_tim():
    torch = pytest.importorskip("torch")
    s, q = torch.tensor(unit(S)), torch.tensor(unit(Q))
    weights = torch.tensor(means(unit(S)), requires_grad=True)
    moments = np.zeros((2, 3, DIM))
    for t in range(1, 61):
        p = (-7.5 * (q[:, None] - weights).square().sum(2)).softmax(1)
        fit = torch.nn.functional.cross_entropy(
            -7.5 * (s[:, None] - weights).square().sum(2), torch.tensor(Y)
        )
        loss = 0.1 * fit + (p.mean(0) * p.mean(0).log()).sum() - 0.1 * (p * p.log()).sum(1).mean()
        g = torch.autograd.grad(loss, weights)[0].numpy()
        moments = 0.9 * moments[0] + 0.1 * g, 0.999 * moments[1] + 0.001 * g**2
        step = moments[0] / (1 - 0.9**t) / (np.sqrt(moments[1] / (1 - 0.999**t)) + 1e-8)
        weights.data -= 0.002 * torch.tensor(step)
    check("tim:steps=60:learning_rate=0.002", -7.5 * squared(unit(Q), weights.detach().numpy()), 1e-3)


def descend(weights, gradient, key, epochs, rate):
    """PyTorch's SGD with momentum and dampening, in the order that the learner draws."""
    places, momentum = np.cumsum(LABELS >= 0) - 1, None
    for order in places[np.asarray(shuffles(key, jnp.asarray(LABELS >= 0), epochs))[:, : len(Y)]]:
        for batch in order[:4], order[4:]:
            g = gradient(weights, batch)
            momentum = g if momentum is None else 0.9 * momentum + 0.1 * g
            weights = weights - rate * momentum
    return weights


def test_linear():
    start_key, order_key = jax.random.split(KEY)
    start = np.asarray(jax.random.uniform(start_key, (4, DIM + 1), minval=-0.25, maxval=0.25))[PRESENT]
    x = np.column_stack([S, np.ones(len(S))])

    def gradient(weights, batch):
        return (softmax(x[batch] @ weights.T, 1) - ONEHOT[batch]).T @ x[batch] / len(batch) + 1e-3 * weights

    weights = descend(start, gradient, order_key, 100, 0.01)
    check("linear", Q @ weights[:, :-1].T + weights[:, -1])


def exact_flow(gains, supply, demand):
    n, m = gains.shape
    sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    # The last sum follows from the others.
    return linprog(-gains.ravel(), A_eq=sums[:-1], b_eq=np.r_[supply, demand][:-1]).x.reshape(n, m)


def test_the_best_flow_is_linprogs_also_where_all_is_tied():
    rng = np.random.default_rng(1)
    gains = rng.uniform(-1, 1, (4, 12, 13, 9))
    supply, demand = rng.dirichlet(np.ones(13), (4, 12)), rng.dirichlet(np.full(9, 0.3), (4, 12))
    gains[1], gains[2, :6], gains[3] = gains[1].round(), 0, 1e-4 * gains[3]
    supply[1:3], demand[1:3] = np.r_[np.full(8, 1 / 8), np.zeros(5)], np.r_[0, np.full(8, 1 / 8)]
    flows = np.asarray(jax.jit(jax.vmap(best_flow))(gains, supply, demand))
    assert flows.min() >= 0
    np.testing.assert_allclose(flows.sum(3), supply, atol=1e-6)
    np.testing.assert_allclose(flows.sum(2), demand, atol=1e-6)
    for i in np.ndindex(4, 12):
        scaled = gains[i] / (np.ptp(gains[i]) or 1)
        best = (scaled * exact_flow(scaled, supply[i], demand[i])).sum()
        assert (scaled * flows[i]).sum() == pytest.approx(best, abs=2e-6)


def test_deepemd_trains_its_nodes_without_a_gradient_through_the_flow():
    torch = pytest.importorskip("torch")

    def logit(u, v):
        weights = [(a @ b.mean(0)).relu().detach().numpy() + 1e-3 for a, b in ((u, v), (v, u))]
        cosines = torch.cosine_similarity((u - u.mean(1, True))[:, None], v - v.mean(1, True), 2)
        flow = exact_flow(cosines.detach().numpy(), *(3 * w / w.sum() for w in weights))
        return 12.5 * (cosines * torch.tensor(flow)).sum() / 3

    def logits(views, nodes):
        return torch.stack([torch.stack([logit(u, v) for v in nodes]) for u in torch.tensor(views).double()])

    def gradient(nodes, batch):
        nodes = torch.tensor(nodes, requires_grad=True)
        loss = torch.nn.functional.cross_entropy(logits(support[batch], nodes), torch.tensor(Y[batch]))
        return torch.autograd.grad(loss, nodes)[0].numpy()

    support = SUPPORT.views[LABELS >= 0].astype(float)
    nodes = descend(np.stack([support[c == Y].mean(0) for c in range(3)]), gradient, KEY, 2, 100)
    check("deepemd:epochs=2", logits(QUERY.views[REAL], torch.tensor(nodes)), 1e-3)


def test_the_grid_doubles_each_cell_about_its_centre():
    grid = parse_method("grid+deepemd").views
    (boxes,) = grid.boxes(None, [None], None)
    assert len(boxes) == grid.count == 13
    expected = [
        [0, 0, 3 / 4, 3 / 4],
        [1 / 4, 0, 1, 3 / 4],
        [0, 0, 1 / 2, 1 / 2],
        [1 / 6, 1 / 6, 5 / 6, 5 / 6],
    ]
    np.testing.assert_allclose(boxes[[0, 1, 4, 8]], expected, atol=1e-6)


def test_calibration_draws_from_the_papers_gaussians_and_fits_them_as_scikit_learn_does():
    linear_model = pytest.importorskip("sklearn.linear_model")
    text, base = "calibration:samples=2003", [BANK[c == BANK_LABELS] for c in np.unique(BANK_LABELS)]
    padded = Task(SUPPORT.only(LABELS >= 0), LABELS, KEY, None, *TaskShape.of(LABELS[None], 4))
    x, labels = map(np.asarray, jax.jit(lambda part, t: part.augmented(t))(bound(text).classifier, padded))
    assert not x[labels < 0].any()
    x, labels, each = x[labels >= 0].astype(float), labels[labels >= 0], 2003 // np.bincount(Y)[Y]
    np.testing.assert_array_equal(labels, np.take(PRESENT, np.r_[Y, Y.repeat(each)]))
    np.testing.assert_allclose(x[: len(Y)], root(S), atol=1e-5)
    for u, drawn in zip(root(S), np.split(x[len(Y) :], each.cumsum()[:-1]), strict=True):
        a, b = sorted(base, key=lambda rows: np.linalg.norm(rows.mean(0) - u))[:2]
        factor = np.linalg.cholesky((np.cov(a.T) + np.cov(b.T)) / 2 + 0.21 + 1e-9 * np.eye(DIM))
        white = np.linalg.solve(factor, (drawn - (a.mean(0) + b.mean(0) + u) / 3).T)
        assert np.abs(white.mean(1)).max() < 4.5 / len(drawn) ** 0.5
        assert np.abs(np.cov(white) - np.eye(DIM)).max() < 5.5 / len(drawn) ** 0.5
    model = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-9).fit(x, labels)
    check(text, model.decision_function(root(Q)), 2e-3)
