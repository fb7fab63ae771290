"""Where the images wait, how many devices share a step and whether it is rematerialised change no loss."""

import contextlib
import dataclasses
import itertools

import jax
import numpy as np
import pytest
from etils import epath
from flax import nnx

from fsljax.config import AugmentConfig, OptimizerConfig, RuntimeConfig, TrainConfig
from fsljax.core import resources, sharding
from fsljax.data.sources import open_dataset
from fsljax.data.survey import survey
from fsljax.models import BackboneConfig, build_backbone
from fsljax.training import loop, memory
from fsljax.training.clock import Clock
from fsljax.training.logs import MetricsLog, read_metrics
from fsljax.training.loop import Stage, train
from fsljax.training.objective import Setup
from fsljax.training.objectives import S2M2, Exemplar
from fsljax.weights.checkpoint import Progress

CONV4 = BackboneConfig("conv4", (4, 4), image_size=8)


@pytest.fixture
def stage_of(tiny_data, tmp_path):
    images, folders = survey(open_dataset(str(tiny_data)).splits["train"]), itertools.count()

    def build(objective, backbone, placement="resident"):
        config = TrainConfig(objective, steps=5, batch_size=16, optimizer=OptimizerConfig(learning_rate=0.01))
        setup = Setup(
            build_backbone(backbone), len(images.classes), len(images), AugmentConfig(), nnx.Rngs(0)
        )
        (run := epath.Path(tmp_path / str(next(folders)))).mkdir()
        runtime = RuntimeConfig(log_every=1, images=placement)
        return objective.build(setup), Stage(
            "train", run, config, images, 0, {}, precision="float32", runtime=runtime
        )

    return build


def losses(objective, stage):
    with contextlib.closing(MetricsLog(stage.run)) as log:
        train(objective, stage, log, Clock())
    return [line["loss"] for line in read_metrics(stage.run)]


def test_resident_and_streamed_runs_give_the_same_losses_on_one_device_and_on_four(stage_of, monkeypatch):
    def both():
        return [
            losses(*stage_of(Exemplar(queue=32, dim=4), CONV4, each)) for each in ("resident", "streamed")
        ]

    on_four = both()
    monkeypatch.setattr(sharding, "devices", lambda: tuple(jax.devices()[:1]))
    on_one = both()
    assert on_four[0] == on_four[1] and on_one[0] == on_one[1] and len(set(on_one[0])) == 5
    np.testing.assert_allclose(on_one, on_four, rtol=1e-4)


def test_a_step_that_would_not_fit_is_rematerialised_and_trains_alike(stage_of, monkeypatch, caplog):
    backbone = BackboneConfig("resnet12", (4, 4), dropout=0.3, image_size=8)
    plain, stage = stage_of(S2M2(), backbone)
    with caplog.at_level("INFO", "fsljax"):
        expected = losses(plain, stage)
        assert "recomputing" not in caplog.text

        # So small a step gains nothing on a CPU. `experiments.compile_h100` shows what a real one saves.
        needs = iter([2 * sharding.device_memory(), 0])
        monkeypatch.setattr(memory, "needed_by", lambda program: next(needs))
        tight, stage = stage_of(S2M2(), backbone)
        np.testing.assert_allclose(losses(tight, stage), expected, rtol=1e-4)
    assert "recomputing activations" in caplog.text
    for ours, theirs in zip(*(jax.tree.leaves(nnx.state(each)) for each in (tight, plain)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)  # BatchNorm's statistics are updated once.


def test_a_cpu_resumes_in_the_type_that_it_began_in_and_keeps_a_users_objective_in_float32(
    stage_of, monkeypatch
):
    monkeypatch.setattr(sharding, "on_lone_cpu", lambda: True)
    monkeypatch.setattr(resources, "multiplies_bfloat16", lambda: True)
    objective, stage = stage_of(Exemplar(queue=32, dim=4), CONV4)

    def chosen(objective, step, made_from):
        progress = Progress({}, made_from, steps=5, step=step)
        return loop._precision(objective, dataclasses.replace(stage, precision="auto"), progress)

    assert chosen(objective, 0, {}) == chosen(objective, 3, {"precision": "bfloat16"}) == "bfloat16"
    assert chosen(objective, 3, {}) == "float32"  # As format 2's checkpoints have it.

    class Mine(type(objective)):
        def __init__(self):
            self.backbone = objective.backbone

    assert chosen(Mine(), 0, {}) == "float32"
