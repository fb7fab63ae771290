import jax
import numpy as np
import optax
import pytest
from flax import nnx

from fsljax.config import AugmentConfig, OptimizerConfig
from fsljax.config_files import load_config
from fsljax.core.errors import UserError
from fsljax.data.batches import Batch
from fsljax.learners.feat import FeatLearner
from fsljax.models import BackboneConfig, build_backbone
from fsljax.training.frozen import stage_weights
from fsljax.training.objective import Setup
from fsljax.training.objectives import LinearBaseline
from fsljax.training.step import first_state, make_optimizer, make_schedule, make_step
from fsljax.weights.tensors import named_tensors


def test_adamw_and_a_halving_rate_follow_pytorch():
    torch = pytest.importorskip("torch")
    config = OptimizerConfig("adamw", 0.1, weight_decay=0.3, schedule="step", milestones=(0.5,), decay=0.5)
    theirs, ours = torch.ones(3, requires_grad=True), np.ones(3, np.float32)
    reference = torch.optim.AdamW([theirs], 0.1, weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.MultiStepLR(reference, [2], 0.5)
    optimizer = make_optimizer(config, make_schedule(config, 4))
    state, update = optimizer.init(ours), jax.jit(optimizer.update)
    for gradient in np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32):
        theirs.grad = torch.tensor(gradient)
        reference.step(), schedule.step()
        updates, state = update(gradient, state, ours)
        ours = optax.apply_updates(ours, updates)
    np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4)


def test_frozen_stages_keep_weights_and_statistics_while_the_head_learns_faster():
    backbone = build_backbone(BackboneConfig("conv4", (4, 4), image_size=8))
    objective = LinearBaseline().build(Setup(backbone, 2, 8, AugmentConfig(), nnx.Rngs(0)))
    before, head = named_tensors(backbone), np.array(objective.head.kernel[...])
    config = OptimizerConfig("adamw", 0.01, weight_decay=1e-3, frozen_stages=1, head_factor=10)
    step, state = jax.jit(make_step(objective, config, 5, 0, "float32")), first_state(objective, config)
    pixels, rows = np.random.default_rng(0).integers(0, 256, (8, 1, 8, 8, 3), np.uint8), np.arange(8)
    state, _ = step(state, Batch(pixels, np.ones((8, 1), np.float32), rows % 2, rows), np.int32(0))
    nnx.update(objective, state.params, state.rest)

    moved = {name: np.abs(x - before[name]).max() for name, x in named_tensors(backbone).items()}
    first = {name for name in moved if ".0." in name}
    assert len(first) == len(moved) / 2
    assert not any(moved[name] for name in first)
    assert all(change for name, change in moved.items() if name not in first and not name.endswith("bias"))
    # Adam's first step is as long as its rate.
    assert max(x for name, x in moved.items() if name.endswith("kernel")) == pytest.approx(0.01, rel=0.01)
    assert np.abs(objective.head.kernel[...] - head).max() == pytest.approx(0.1, rel=0.01)


def test_a_resnets_first_stage_takes_in_its_stem():
    backbone = build_backbone(BackboneConfig("resnet18", (4, 4, 4, 4), image_size=8), abstract=True)
    parts = {path[:2] if path[0] == "groups" else path[0] for path in stage_weights(backbone, 2)}
    assert parts == {"conv", "bn", ("groups", 0), ("groups", 1)}
    with pytest.raises(UserError, match="has 4 stages"):
        stage_weights(backbone, 5)


def test_adamw_moves_feats_attention_by_a_small_share_of_its_size():
    optimizer = load_config("feat:finetune").train.optimizer
    size = FeatLearner().first_weights(512, np.random.default_rng(0))["feat_output"].std()
    assert optimizer.name == "adamw" and optimizer.learning_rate * optimizer.head_factor < size / 20


@pytest.mark.parametrize("recipe", ["meta_baseline", "feat", "deepemd", "deepemd_grid"])
@pytest.mark.parametrize("preset", ["small", "finetune", "paper"])
def test_episodes_follow_a_classifier_at_a_far_lower_rate(recipe, preset):
    config = load_config(f"{recipe}:{preset}")
    assert config.train.optimizer.learning_rate < config.pretrain.optimizer.learning_rate / 20
