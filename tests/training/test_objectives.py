"""Each loss against a plain NumPy version, on a linear backbone whose features are easy to recompute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from scipy.special import log_softmax, softmax

from fsljax.config import AugmentConfig
from fsljax.data.batches import Batch
from fsljax.models import BACKBONES, Backbone, BackboneConfig
from fsljax.models.layers import BatchNorm, Linear, TrainContext
from fsljax.training.objective import TRAINED, Setup
from fsljax.training.objectives import S2M2, BaselinePlusPlus, Cosine, Exemplar, InvEqu, ProtoNet
from fsljax.training.objectives.inv_equ import sixteen_transforms

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (8, 2, 6, 6, 3), np.uint8)
LABELS = np.array([0, 0, 1, 1, 2, 2, 0, 0])
BATCH = Batch(jnp.array(PIXELS), jnp.ones((8, 2)), jnp.array(LABELS), jnp.arange(8) + 2)
X = PIXELS[:, 0] / 255
PLAIN = AugmentConfig(flip=False)


class Flat(Backbone):
    channels = 5

    def __init__(self, config, *, rngs):
        super().__init__(config)
        self.linear = Linear(6 * 6 * 3, 5, rngs=rngs)

    def stages(self):
        return [lambda x, train: jnp.tanh(self.linear(x.reshape(len(x), 1, 1, -1)))]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(BACKBONES, "flat", Flat)


def build(config, earlier=None):
    description = BackboneConfig("flat", image_size=6, mean=(0.5,) * 3, std=(1,) * 3)
    backbone = earlier.backbone if earlier else Flat(description, rngs=nnx.Rngs(0))
    return config.build(Setup(backbone, 3, 12, PLAIN, nnx.Rngs(2 if earlier else 1), earlier))


def train():
    return TrainContext(jax.random.key(0))


def value(variable):
    return np.array(variable[...], float)


def linear(layer, x):
    return x @ value(layer.kernel) + value(layer.bias)


def features(backbone, x):
    return np.tanh(linear(backbone.linear, x.reshape(len(x), -1) - 0.5))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def nll(logits, labels):
    return -np.mean([log_softmax(row)[label] for row, label in zip(logits, labels, strict=True)])


def cosine_logits(head, x, scale):
    return scale * np.linalg.norm(value(head.directions), axis=1) * (unit(x) @ unit(value(head.directions)).T)


def mlp(head, x, training=True):
    for index, layer in enumerate(head.layers[:-1]):
        x = linear(layer, x)
        if head.norms:
            norm = head.norms[index]
            mean, var = (x.mean(0), x.var(0)) if training else (value(norm.mean), value(norm.var))
            x = (x - mean) / np.sqrt(var + 1e-5)
        x = np.maximum(x, 0)
    return linear(head.layers[-1], x)


@pytest.mark.parametrize(("config", "scale", "outputs"), [(Cosine(), 10, 3), (BaselinePlusPlus(), 2, 200)])
def test_cosine_classifiers(config, scale, outputs):
    objective = build(config)
    logits = cosine_logits(objective.head, features(objective.backbone, X), scale)
    assert logits.shape == (8, outputs)
    assert objective(BATCH, train())["loss"] == pytest.approx(nll(logits, LABELS), rel=1e-5)
    assert ("scale" in nnx.state(objective, TRAINED)["head"]) == isinstance(config, Cosine)


def test_a_fixed_cosine_classifier_learns_only_directions():
    objective = build(Cosine(scale=7, fixed=True))
    logits = 7 * unit(features(objective.backbone, X)) @ unit(value(objective.head.directions)).T
    assert objective(BATCH, train())["loss"] == pytest.approx(nll(logits, LABELS), rel=1e-5)
    assert list(nnx.state(objective, TRAINED)["head"]) == ["directions"]


@pytest.mark.parametrize("masked", [True, False])
def test_exemplar(masked):
    objective = build(Exemplar(masked, queue=10, dim=4, momentum=0.75))
    objective.queue_labels[...] = queue_labels = jnp.array([0, 1, 2, -1, 0, 1, 2, -1, 0, 1])
    objective.queue_start[...] = jnp.int32(6)
    kernel = value(objective.backbone.linear.kernel)
    objective.backbone.linear.kernel[...] += 0.1
    queue, loss = value(objective.queue), objective(BATCH, train())["loss"]

    np.testing.assert_allclose(value(objective.frozen["backbone"].linear.kernel), kernel + 0.025, atol=1e-6)
    queries = unit(mlp(objective.head, features(objective.backbone, X)))
    keys = unit(mlp(objective.frozen["head"], features(objective.frozen["backbone"], PIXELS[:, 1] / 255)))
    losses = []
    for q, k, label in zip(queries, keys, LABELS, strict=True):
        negatives = [
            q @ entry
            for entry, other in zip(queue, queue_labels, strict=True)
            if not masked or other != label
        ]
        losses.append(-log_softmax(np.array([q @ k, *negatives]) / 0.07)[0])
    assert loss == pytest.approx(np.mean(losses), rel=1e-4)
    slots = [6, 7, 8, 9, 0, 1, 2, 3]
    np.testing.assert_allclose(value(objective.queue)[slots], keys, atol=1e-5)
    assert list(value(objective.queue_labels)[slots]) == list(LABELS) and value(objective.queue_start) == 4
    assert set(nnx.state(objective, TRAINED)) == {"backbone", "head"}


def test_shuffled_groups_equal_moving_the_rows_and_moving_them_back():
    x, places = RNG.normal(size=(8, 3, 3, 2)).astype(np.float32), RNG.permutation(8)
    moved = x[np.argsort(places)].reshape(2, -1, 2)
    expected = ((moved - moved.mean(1, keepdims=True)) / np.sqrt(moved.var(1, keepdims=True) + 1e-5)).reshape(
        x.shape
    )
    result = BatchNorm(2)(jnp.array(x), TrainContext(jax.random.key(0), groups=2, places=jnp.array(places)))
    np.testing.assert_allclose(result, expected[places], atol=1e-5)


def test_protonet():
    objective = build(ProtoNet(way=2, shot=3, queries=1))
    episode = unit(features(objective.backbone, X)).reshape(2, 4, 5)
    logits = 10 * episode[:, 3] @ unit(episode[:, :3].mean(1)).T
    assert objective(BATCH, train())["loss"] == pytest.approx(nll(logits, [0, 1]), rel=1e-5)


def rotation_loss(objective, images, labels):
    turned = features(objective.backbone, np.array([np.rot90(x, k) for k in range(4) for x in images]))
    classes = nll(cosine_logits(objective.head, turned, 2), np.tile(labels, 4))
    return (classes + nll(linear(objective.turn_head, turned), np.repeat(range(4), len(images)))) / 2


def test_s2m2():
    first = build(S2M2(mixup=False))
    assert first(BATCH, train())["loss"] == pytest.approx(rotation_loss(first, X, LABELS), rel=1e-5)
    second = build(S2M2(), first)
    assert second.head is first.head and second.turn_head is not first.turn_head
    metrics = second(BATCH, train())
    assert metrics["loss"] - metrics["mixup_loss"] == pytest.approx(
        rotation_loss(second, X[::4], LABELS[::4]), rel=1e-5
    )

    partner, plain = np.arange(8) - 1, features(second.backbone, X)
    for site, mixed in enumerate(
        [features(second.backbone, 0.3 * X + 0.7 * X[partner]), 0.3 * plain + 0.7 * plain[partner]]
    ):
        logits = cosine_logits(second.head, mixed, 2)
        expected = 0.3 * nll(logits, LABELS) + 0.7 * nll(logits, LABELS[partner])
        assert second.mixup(jnp.array(X), BATCH.labels, 0.3, site, train()) == pytest.approx(
            expected, rel=1e-5
        )


def test_the_sixteen_transforms_are_turns_of_four_stretched_cuts():
    transforms = np.asarray(sixteen_transforms(BATCH, jax.random.key(0), PLAIN))[0].reshape(4, 4, 6, 6, 3)
    for turns, (height, width) in zip(transforms, [(6, 6), (4, 6), (6, 4), (4, 4)], strict=True):
        cuts = [X[0, y : y + height, x : x + width, 0] for y in range(7 - height) for x in range(7 - width)]
        stretched = [
            Image.fromarray(cut.astype(np.float32)).resize((6, 6), Image.Resampling.BILINEAR) for cut in cuts
        ]
        assert any(np.allclose(turns[0, ..., 0], candidate, atol=1e-5) for candidate in stretched)
        np.testing.assert_array_equal(turns, [np.rot90(turns[0], k) for k in range(4)])


def test_inv_equ_with_distillation():
    teacher = build(InvEqu(dim=4))
    student = build(InvEqu(distil=True, dim=4, temperature=0.5), teacher)
    pixels, negatives, memory = RNG.random((8, 16, 6, 6, 3)), RNG.normal(size=(7, 4)), value(student.memory)

    def outputs(objective, training):
        x, heads = features(objective.backbone, pixels.reshape(-1, 6, 6, 3)), objective.heads
        return (
            x,
            linear(heads.classes, x),
            mlp(heads.transforms, x, training),
            mlp(heads.invariant, x, training),
        )

    def contrast(anchor, z):
        return -log_softmax(np.array([unit(anchor) @ unit(z), *(unit(negatives) @ unit(z))]) / 0.5)[0]

    def kl(ours, theirs):
        return (
            16
            * (softmax(theirs / 4, 1) * (log_softmax(theirs / 4, 1) - log_softmax(ours / 4, 1))).sum(1).mean()
        )

    ours, theirs = outputs(student, True), outputs(teacher, False)
    z = ours[3].reshape(8, 16, 4)
    invariance = np.mean(
        [contrast(z[i, 0] if t else memory[i + 2], z[i, t]) for i in range(8) for t in range(16)]
    )
    expected = nll(ours[1], np.repeat(LABELS, 16)) + nll(ours[2], np.tile(range(16), 8)) + invariance
    expected += kl(ours[1], theirs[1]) + kl(ours[2], theirs[2])
    expected += np.mean((ours[0] - theirs[0]) ** 2) + np.mean((ours[3] - theirs[3]) ** 2)
    assert student.loss(jnp.array(pixels), BATCH, jnp.array(negatives), train())["loss"] == pytest.approx(
        expected, rel=1e-4
    )
    memory[2:10] = 0.99 * memory[2:10] + 0.01 * z[:, 0]
    np.testing.assert_allclose(value(student.memory), memory, atol=1e-5)
    assert not np.allclose(ours[0], theirs[0])
