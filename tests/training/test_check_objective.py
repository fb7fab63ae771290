"""Tests `check_objective` on objectives with one fault each, and the objective that the docs work through."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from fsljax.config import AugmentConfig, ObjectiveConfig
from fsljax.data.batches import Batch
from fsljax.models import BackboneConfig, build_backbone
from fsljax.models.layers import TrainContext
from fsljax.testing import check_objective
from fsljax.testing.indices import with_index_faults
from fsljax.training.objective import Objective, Setup

BACKBONE = BackboneConfig("conv4", widths=(4,), image_size=4)


@dataclasses.dataclass
class Faulty(ObjectiveConfig):
    """An objective whose `loss` is a function of the crops' features, one more weight and the batch."""

    loss: Callable

    def build(self, setup):
        return FaultyLoss(setup, self.loss)


class FaultyLoss(Objective):
    def __init__(self, setup, loss):
        super().__init__(setup)
        self.loss, self.weight = loss, nnx.Param(jnp.ones(10))

    def __call__(self, batch, train):
        features = self.backbone(self.views(batch, train)[:, 0], train)[:, None]
        return {"loss": self.loss(features, self.weight[...], batch).mean()}


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            lambda x, w, batch: x[:, 1] * w[0],
            r"test_check_objective.py, line \d+: index 1 out of .*`views\(\)`",
        ),
        (lambda x, w, batch: x.sum() * w[batch.labels], r"out of range at .*test_check_objective.py:\d+"),
        (lambda x, w, batch: x * jax.lax.stop_gradient(w[0]), "no gradient for weight. "),
        (lambda x, w, batch: x * w[0] / jax.device_count(), "loss depends on the number of devices"),
    ],
    ids=["constant index", "computed index", "no gradient", "devices"],
)
def test_a_fault_is_named(loss, message):
    with pytest.raises(AssertionError, match=message):
        check_objective(Faulty(loss), backbone=BACKBONE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda backbone, crops: backbone(crops[:, 0]).mean(), 'a dict with the key "loss"'),
        (lambda backbone, crops: {"cost": backbone(crops[:, 0]).mean()}, 'a dict with the key "loss"'),
        (lambda backbone, crops: {"loss": backbone(crops[:, 0]).mean(1)}, r'"loss" with the shape \(\d+,\)'),
        (
            lambda backbone, crops: {"loss": 0.0, "features": backbone(crops[:, 0])},
            '"features" with the shape',
        ),
        (lambda backbone, crops: {"loss": backbone(crops).mean()}, r"not \[\d+, 1, 4, 4, 3\].*crops\[:, 0\]"),
    ],
    ids=["bare loss", "other key", "loss per image", "array as a metric", "axis of views"],
)
def test_a_wrong_shape_or_result_is_explained(call, message, monkeypatch):
    monkeypatch.setattr(
        FaultyLoss, "__call__", lambda self, batch, train: call(self.backbone, self.views(batch, train))
    )
    with pytest.raises(AssertionError, match=message):
        check_objective(Faulty(call), backbone=BACKBONE)


@pytest.mark.parametrize(
    ("operation", "largest"),
    [
        (lambda x, i: x[i], 2),
        (lambda x, i: x[:, i[None]], 4),
        (lambda x, i: jnp.take_along_axis(x, jnp.full((3, 1), i), 1), 4),
        (lambda x, i: x.at[i[None]].set(0), 2),
        (lambda x, i: jax.vmap(lambda row, j: row.at[j].add(1))(x, jnp.full(3, i)), 4),
        (lambda x, i: jax.lax.dynamic_update_slice(x, x[:, :2], (0, i)), 3),
    ],
)
def test_each_kind_of_indexing_is_at_fault_just_beyond_its_range(operation, largest):
    checked = jax.jit(with_index_faults(operation))
    indices = 0, largest, largest + 1, -9
    at_fault = [any(checked(np.ones((3, 5)), np.int32(i))[1].values()) for i in indices]
    assert at_fault == [False, False, True, True]


def test_the_documented_contrastive_loss_is_equation_2_of_khosla_et_al(monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    monkeypatch.setattr(ObjectiveConfig, "kinds", type(ObjectiveConfig.kinds)("objective"))
    exec(re.search(r"# supcon\.py\n(.*?)```", page, re.S)[1], names := {"__name__": __name__})
    config = names["SupCon"](temperature=0.5)
    setup = Setup(build_backbone(BACKBONE), 3, 4, AugmentConfig(flip=False), nnx.Rngs(0))
    pixels = np.random.default_rng(0).integers(0, 256, (4, config.views(), 4, 4, 3), np.uint8)
    batch = Batch(pixels, np.ones((4, 2), np.float32), labels=np.array([0, 1, 0, 2]), indices=np.arange(4))

    @nnx.jit
    def loss_and_embeddings(objective):
        train = TrainContext(jax.random.key(0))
        z = objective.head(objective.backbone(pixels.reshape(8, 4, 4, 3) / 255, train))
        return objective(batch, train)["loss"], z

    loss, z = map(np.asarray, loss_and_embeddings(config.build(setup)))
    z = z / np.linalg.norm(z, axis=1, keepdims=True)
    terms = []
    for i in range(8):
        weights = {a: np.exp(z[i] @ z[a] / 0.5) for a in range(8) if a != i}
        positives = [p for p in weights if batch.labels[p // 2] == batch.labels[i // 2]]
        terms.append(-np.mean([np.log(weights[p] / sum(weights.values())) for p in positives]))
    assert loss == pytest.approx(np.mean(terms), rel=1e-4)
