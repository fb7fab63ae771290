"""The trained rivals' losses against their papers' equations, and FEAT's way from training to use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.optimize import linprog
from scipy.special import log_softmax, softmax

import fsljax
from fsljax import pipeline, weights
from fsljax.config import AugmentConfig
from fsljax.config_files import load_config
from fsljax.core.errors import UserError
from fsljax.data import crops
from fsljax.data.batches import Batch
from fsljax.evaluation import parse_method
from fsljax.features.bank import given_for
from fsljax.models import Backbone, BackboneConfig, build_backbone
from fsljax.models.layers import TrainContext
from fsljax.presets import PRESETS
from fsljax.training.objective import TRAINED, Setup
from fsljax.training.objectives import Cosine, DeepEmd, Feat, LinearBaseline, MetaBaseline, Rfs, feat

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 3, 4, 4, 3), np.uint8)
LABELS = np.arange(12, dtype=np.int32) // 3 % 2
BATCH = Batch(PIXELS, np.ones((12, 3), np.float32), LABELS, np.arange(12))


class Projection(Backbone):
    channels = 5

    def __init__(self, seed=0):
        super().__init__(BackboneConfig(image_size=4))
        self.kernel = nnx.Param(jnp.float32(np.random.default_rng(seed).normal(size=(48, 5))))

    def __call__(self, pixels, train=None):
        return (pixels.reshape(len(pixels), -1) - 0.45) @ self.kernel[...]


def build(config, earlier=None):
    backbone = earlier.backbone if earlier else Projection()
    return config.build(
        Setup(backbone, 2, 12, AugmentConfig(flip=False), nnx.Rngs(int(bool(earlier))), earlier)
    )


@nnx.jit
def loss(objective):
    return objective(BATCH, TrainContext(jax.random.key(0)))["loss"]


def features(backbone):
    return (PIXELS.reshape(12, 3, -1) / 255 - 0.45) @ np.array(backbone.kernel[...], float)


def logits(backbone, head):
    return features(backbone)[:, 0] @ np.array(head.kernel[...]) + np.array(head.bias[...])


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def episodes_loss(episodes, shot, summarise, score):
    losses = []
    for classes in episodes:
        summaries = summarise(classes)
        for label, images in enumerate(classes):
            losses += [-log_softmax([score(x, own) for own in summaries])[label] for x in images[shot:]]
    return np.mean(losses)


def test_the_linear_baseline_and_its_distilled_student():
    teacher = build(LinearBaseline())
    theirs = logits(teacher.backbone, teacher.head)
    assert loss(teacher) == pytest.approx(-log_softmax(theirs, 1)[range(12), LABELS].mean(), rel=1e-4)

    student = build(Rfs(share=0.3, fresh=False), teacher)
    student.backbone.kernel[...] *= 2
    ours, soft = logits(student.backbone, student.head), softmax(theirs / 4, 1)
    taught = 16 * (soft * (np.log(soft) - log_softmax(ours / 4, 1))).sum(1).mean()
    expected = -0.7 * log_softmax(ours, 1)[range(12), LABELS].mean() + 0.3 * taught
    assert loss(student) == pytest.approx(expected, rel=1e-4)
    assert set(nnx.state(student, TRAINED)) == {"backbone", "head"}


def test_meta_baseline():
    objective = build(MetaBaseline(way=2, shot=2, queries=1))
    episodes = features(objective.backbone)[:, 0].reshape(2, 2, 3, 5)
    expected = episodes_loss(episodes, 2, lambda x: x[:, :2].mean(1), lambda x, mean: 10 * cosine(x, mean))
    assert loss(objective) == pytest.approx(expected, rel=1e-4)


def test_feat(monkeypatch):
    objective = build(Feat(way=3, shot=1, queries=1, weight=0.5, temperature=8))
    for name in "feat_gain", "feat_shift":
        objective.backbone.learner_weights[name][...] += np.arange(5.0)
    w = {name.removeprefix("feat_"): np.array(x, float) for name, x in objective.backbone.carried().items()}

    def attend(members):
        adapted = []
        for x in members:
            shares = softmax([(x @ w["query"]) @ (other @ w["key"]) / np.sqrt(5) for other in members])
            x = x + shares @ (members @ w["value"]) @ w["output"] + w["bias"]
            adapted.append((x - x.mean()) / np.sqrt(x.var() + 1e-5) * w["gain"] + w["shift"])
        return np.array(adapted)

    episodes = features(objective.backbone)[:, 0].reshape(2, 3, 2, 5)
    main = episodes_loss(episodes, 1, lambda x: attend(x[:, 0]), lambda x, c: -np.square(x - c).sum() / 64)
    contrast = episodes_loss(
        episodes, 0, lambda x: [attend(own).mean(0) for own in x], lambda x, c: -np.square(x - c).sum() / 8
    )
    monkeypatch.setattr(feat, "dropout", lambda x, rate, train: x)
    assert loss(objective) == pytest.approx(main + 0.5 * contrast, rel=1e-4)


def test_deepemd():
    def score(u, v):
        supply, demand = (np.maximum(a @ b.mean(0), 0) + 1e-3 for a, b in ((u, v), (v, u)))
        gains = np.array([cosine(a - a.mean(), b - b.mean()) for a in u for b in v])
        sums = np.vstack([np.kron(np.eye(3), np.ones(3)), np.kron(np.ones(3), np.eye(3))])
        return -12.5 * linprog(-gains, A_eq=sums, b_eq=[*supply / supply.sum(), *demand / demand.sum()]).fun

    objective = build(DeepEmd(way=2, queries=2, crops=3))
    value, gradient = nnx.jit(nnx.value_and_grad(loss))(objective)
    episodes = features(objective.backbone).reshape(2, 2, 3, 3, 5)
    assert value == pytest.approx(episodes_loss(episodes, 1, lambda x: x[:, 0], score), rel=1e-3)
    assert 0 < np.abs(gradient["backbone"]["kernel"][...]).sum() < np.inf


def test_grid_cells_and_the_centre_view_are_cut_from_the_original():
    cells = crops.grid_boxes((1, 3), np.array([1.0, 2.0]))
    np.testing.assert_allclose(
        6 * cells[[0, 1, 2, 5]], [[0, 0, 6, 6], [0, 0, 3, 3], [1, 0, 5, 3], [1, 1, 5, 5]]
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_the_grid_is_validated_at_one_shot_where_no_nodes_are_trained(preset):
    validation = load_config(f"deepemd_grid:{preset}").train.validation
    assert (validation.method, validation.shot) == ("grid+deepemd", 1)


def test_feats_attention_is_trained_and_reaches_exports_and_classifiers(tmp_path, make_folders):
    names = {f"{split}/{split}{i}": 4 for split in ("train", "val", "test") for i in range(2)}
    make_folders(tmp_path / "data", names)
    changes = "data.path=DATA backbone.widths=8 backbone.image_size=8 pretrain.objective=none train.steps=2"
    changes += " train.batch_size=8 train.objective.way=2 train.objective.queries=3 eval.methods=feat"
    changes += " train.validation.every=2 train.validation.episodes=4 eval.way=2 eval.shots=1 eval.queries=2"
    overrides = dict(word.split("=") for word in f"{changes} eval.episodes=4".split())
    pipeline.run(
        load_config("feat:demo", overrides | {"data.path": str(tmp_path / "data")}), tmp_path / "run"
    )

    trained = fsljax.load_backbone(tmp_path / "run")
    assert np.abs(trained.carried()["feat_gain"] - 1).max() > 0
    weights.save_weights(trained, export := tmp_path / "feat.safetensors")
    jax.tree.map(np.testing.assert_array_equal, fsljax.load_backbone(export).carried(), trained.carried())

    photos = sorted(map(str, (tmp_path / "data" / "val").glob("*/*")))
    classifier = fsljax.Classifier(str(export), method="feat").fit(tmp_path / "data" / "test")
    classifier.save(tmp_path / "saved.fsl")
    restored = fsljax.Classifier.load(tmp_path / "saved.fsl")
    assert restored.predict(photos) == classifier.predict(photos)

    Cosine().build(
        Setup(trained, 2, 8, AugmentConfig(), nnx.Rngs(0))
    )  # Other training outdates the attention.
    method = parse_method("feat")
    for backbone in trained, build_backbone(trained.config, abstract=True), None:
        with pytest.raises(UserError, match="a run of --config feat"):
            method.bind(given_for(method.needs, None, backbone))
