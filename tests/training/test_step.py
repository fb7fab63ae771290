import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from fsljax import methods
from fsljax.config import AugmentConfig, OptimizerConfig
from fsljax.core import sharding
from fsljax.data.batches import Batch
from fsljax.models import BackboneConfig, build_backbone
from fsljax.models.layers import TrainContext
from fsljax.training.objective import Setup
from fsljax.training.objectives import S2M2, Cosine, Exemplar, InvEqu, ProtoNet
from fsljax.training.step import first_state, make_optimizer, make_schedule, make_step

SIZE = 14  # No other axis has this length, so it marks images in the compiled program.
UNCHANGED = AugmentConfig(crop="none", flip=False)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.device_get(jax.tree.leaves(tree))])


def build(config, augment):
    backbone = build_backbone(BackboneConfig("resnet12", (8,), image_size=SIZE))
    return config.build(Setup(backbone, 2, 16, augment, nnx.Rngs(0)))


def on_devices(objective, optimizer, *settings):
    step = jax.jit(make_step(objective, optimizer, *settings), out_shardings=sharding.replicated())
    return step, sharding.replicate(first_state(objective, optimizer))


def two_colours(views):
    labels = np.arange(16, dtype=np.int32) // 2 % 2
    pixels = np.random.default_rng(0).integers(0, 128, (16, views, SIZE, SIZE, 3), np.uint8)
    pixels[labels == 1, ..., 0] += 127
    return Batch(pixels, np.ones(pixels.shape[:2], np.float32), labels, np.arange(16, dtype=np.int32))


@pytest.mark.parametrize(
    "config",
    [
        OptimizerConfig(weight_decay=0.1),
        OptimizerConfig(nesterov=False, schedule="step", milestones=(0.3, 0.7)),
        OptimizerConfig("adam", 1e-2, schedule="constant"),
    ],
)
def test_optimizers_follow_pytorch(config):
    torch = pytest.importorskip("torch")
    theirs, ours = torch.ones(3, requires_grad=True), jnp.ones(3)
    options = {"lr": config.learning_rate, "weight_decay": config.weight_decay}
    if config.name == "adam":
        reference = torch.optim.Adam([theirs], **options)
    else:
        reference = torch.optim.SGD([theirs], momentum=0.9, nesterov=config.nesterov, **options)
    if config.schedule == "cosine":
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 10)
    else:
        schedule = torch.optim.lr_scheduler.MultiStepLR(reference, [3, 7] if config.milestones else [])
    optimizer = make_optimizer(config, make_schedule(config, 10))
    state = optimizer.init(ours)
    for gradient in np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32):
        theirs.grad = torch.tensor(gradient)
        reference.step()
        schedule.step()
        updates, state = optimizer.update(jnp.array(gradient), state, ours)
        ours = optax.apply_updates(ours, updates)
    np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-5)


def test_warm_up_reaches_the_rate_and_then_decays():
    schedule = make_schedule(OptimizerConfig(learning_rate=1, warmup_steps=4), 8)
    np.testing.assert_allclose([schedule(n) for n in (0, 3, 4, 6)], [0.25, 1, 1, 0.5], atol=1e-6)


@pytest.mark.parametrize(
    "config",
    [Cosine(), Exemplar(queue=32, dim=4), ProtoNet(2, 1, 1), S2M2(), InvEqu(dim=4, negatives=5)],
    ids=lambda config: config.name,
)
def test_a_bfloat16_step_learns_gathers_no_images_and_lowers_for_tpu(config):
    objective = build(config, AugmentConfig(jitter=0.5, strength=0.1))
    step, state = on_devices(objective, OptimizerConfig(learning_rate=0.02), 30, 0, "bfloat16")
    batch = sharding.shard(two_colours(config.views()))

    traced = step.trace(state, batch, np.int32(0))
    assert re.search(r"stablehlo.convolution.*bf16", traced.lower(lowering_platforms=("tpu",)).as_text())
    compiled = traced.lower().compile()
    assert ("all-reduce" in compiled.as_text()) == (jax.device_count() > 1)
    assert not re.findall(
        rf".*\b{SIZE},{SIZE}\b.* (?:all-gather|all-to-all|all-reduce)(?:-start)?\(", compiled.as_text()
    )

    losses = []
    for n in range(30):
        state, metrics = compiled(state, batch, np.int32(n))
        losses.append(float(metrics["loss"]))
    assert np.mean(losses[-5:]) < 0.95 * np.mean(losses[:3])
    assert all(leaf.dtype == jnp.float32 for leaf in jax.tree.leaves(state.params))


@pytest.fixture(scope="module")
def gradient_on_one_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        graph, params, rest = nnx.split(build(Cosine(), UNCHANGED), nnx.Param, ...)

        def loss(params):
            return nnx.merge(graph, params, rest, copy=True)(two_colours(1), TrainContext(jax.random.key(0)))[
                "loss"
            ]

        return flat(jax.jit(jax.grad(loss))(params))


# TF32, a GPU's default, would miss the first bound. In bfloat16 some pooling windows get another winner.
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_a_step_descends_the_gradient_that_one_cpu_finds(precision, error, gradient_on_one_cpu):
    plain = OptimizerConfig(learning_rate=1, momentum=0, weight_decay=0, schedule="constant")
    step, state = on_devices(build(Cosine(), UNCHANGED), plain, 1, 0, precision)
    before = flat(state.params)
    state, _ = step(state, sharding.shard(two_colours(1)), np.int32(0))
    missed = before - flat(state.params) - gradient_on_one_cpu
    assert np.linalg.norm(missed) < error * np.linalg.norm(gradient_on_one_cpu)


def test_the_kernels_lower_for_tpu_at_the_highest_precision():
    def kernels(support, query, key):
        flat, queries = support[:, :, 0], query[:, 0]
        centroid = methods.task_centroid(flat[0], queries, k=3)
        return (
            [methods.soc_scores(support, query, search=search) for search in ("exact", "iterative")],
            methods.foreground_scores(query, key),
            methods.cosine_head_scores(methods.remove_projection(flat, centroid), queries, key),
            methods.logistic_scores(flat, queries),
            methods.prototype_scores(flat, queries),
        )

    arguments = jnp.ones((2, 3, 4, 16)), jnp.ones((5, 4, 16)), jax.random.key(0)
    program = jax.export.export(jax.jit(kernels), platforms=["tpu"])(*arguments).mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", program)
    assert products and not [product for product in products if "HIGHEST" not in product]
