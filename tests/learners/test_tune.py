import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from scipy import special

from fsljax import Classifier
from fsljax.core import storage
from fsljax.learners import Resources, Rows, driver
from fsljax.learners.tune import _TUNED, Tune, jitter
from fsljax.methods.episodic import draw_batch, leave_one_out_loss
from fsljax.methods.sphere import unit
from fsljax.models import BackboneConfig, build_backbone


def test_the_loss_follows_a_plain_loop():
    labels, images = np.array([0, 0, 0, 1, 1, 2, 3, 3]), np.array([0, 0, 1, 2, 2, 3, 4, 5])
    z, losses = unit(np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)), []
    for row in 0, 1, 2, 3, 4, 6, 7:
        kept = np.arange(8) != row if labels[row] == 1 else images != images[row]
        logits = [10 * z[row] @ unit(z[kept & (labels == label)].sum(0)) for label in range(4)]
        losses.append(-special.log_softmax(logits)[labels[row]])
    assert jax.jit(leave_one_out_loss)(z, labels, images) == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_batch_takes_all_of_a_small_support_and_whole_tasks_of_a_large_one():
    draw = jax.jit(draw_batch, static_argnums=(1, 3))
    labels = np.array([0] * 7 + [-1, 1, 2, 2, -1])
    assert (
        np.bincount(draw(labels, 3, jax.random.key(0), 20), minlength=12).tolist()
        == (2 * (labels >= 0)).tolist()
    )
    labels, met = np.arange(90) // 9, set()
    for seed in range(60):
        rows = np.asarray(draw(labels, 10, jax.random.key(seed), 15))
        assert len(set(rows)) == 15 and np.unique(labels[rows], return_counts=True)[1].tolist() == [5, 5, 5]
        met.update(rows.tolist())
    assert len(met) == 90


@pytest.mark.parametrize("way", [5, 8, 30])
def test_many_classes_of_one_photo_each_still_give_a_loss(way):
    labels = np.r_[np.arange(way), -1, -1]
    rows = np.asarray(jax.jit(draw_batch, static_argnums=(1, 3))(labels, way, jax.random.key(0), 8))
    assert np.unique(labels[rows], return_counts=True)[1].tolist() == [2] * 4
    features = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    assert jax.jit(leave_one_out_loss)(features, labels[rows], rows) > 0


def test_jitter_neither_mirrors_nor_changes_hue():
    image = np.zeros((20, 16, 16, 3), np.float32)
    image[:, :, :8, 0], image[:, :, 8:, 2] = 0.7, 0.7
    varied = np.asarray(jax.jit(jitter)(image, jax.random.key(0)))
    assert (varied[:, :, 0].argmax(-1) == 0).all() and (varied[:, :, -1].argmax(-1) == 2).all()
    assert varied.std(0).mean() > 0.02


def test_tuning_lowers_the_loss_runs_once_and_saves_only_what_changed(tmp_path, monkeypatch):
    backbone = build_backbone(BackboneConfig("conv4", widths=(12,), image_size=12))
    rng, stripes = np.random.default_rng(0), np.sin(np.arange(12) * 1.5)[:, None, None] * np.ones((12, 3))
    images = [
        (0.5 + 0.15 * s + rng.normal(0, 0.1, s.shape)).clip(0, 1)
        for s in [stripes, stripes.swapaxes(0, 1)] * 6
    ]
    labels, fits, fit = ["across", "down"] * 6, [], driver._fit_once
    monkeypatch.setattr(
        driver, "_fit_once", lambda learner, *given: fits.append(learner.needs.pixels) or fit(learner, *given)
    )
    classifier = Classifier(backbone, "tune:steps=40:batch=12:learning_rate=0.03").fit(images[:6], labels[:6])
    answers = classifier.predict(images[6:])
    assert [answer.label for answer in answers] == labels[6:]

    def loss(network):
        return leave_one_out_loss(network(np.float32(images[:6])), jnp.arange(6) % 2, jnp.arange(6))

    fitted, tuned = classifier._fitted.calibrated.fitted, nnx.clone(backbone)
    nnx.update(tuned, fitted.state[0]["classifier"].weights)
    assert loss(tuned) < loss(backbone) / 2
    # A callback to the host would defeat the compilation cache, and fail where JAX has no CPU device.
    task = driver._padded_task(classifier._fitted.photos.rows, classifier._fitted.photos.labels)
    assert "callback" not in fit.lower(fitted.learner, task, None).as_text()
    classifier.save(tmp_path / "c.npz")
    stored = storage.read_arrays(tmp_path / "c.npz", "classifier")[1]
    assert [array.shape for name, array in stored.items() if ".weights.blocks" in name] == [(12,)] * 3
    assert Classifier.load(tmp_path / "c.npz", backbone).predict(images[6:]) == answers and sum(fits) == 1


def test_no_vote_gives_adapt_and_keeping_no_change_undoes_tuning():
    backbone = build_backbone(BackboneConfig("conv4", widths=(12,), image_size=12))
    images = np.random.default_rng(0).integers(0, 256, (10, 12, 12, 3), np.uint8)
    settings = "vote=0", "kept=0:learning_rate=0.3", "learning_rate=1e-9"
    frozen, silent, undone, unmoved = (
        Classifier(backbone, method).fit(images[:6], list("aabbcc")).probabilities(images[6:])
        for method in ("focus-zooms+adapt", *(f"tune:steps=1:batch=4:{each}" for each in settings))
    )
    np.testing.assert_allclose(silent, frozen, atol=1e-4)
    np.testing.assert_allclose(undone, unmoved, atol=1e-4)
    assert abs(undone - frozen).max() > 0.01


def test_the_tuned_networks_vote_is_the_squared_mean_cosine_of_the_frozen_features(tmp_path):
    backbone = build_backbone(BackboneConfig("conv4", widths=(12,), image_size=12))
    images = (
        np.random.default_rng(0).integers(0, 256, (4, 12, 12, 3))
        * np.r_[np.eye(3), [[1, 1, 0]]][:, None, None]
    )
    Classifier(backbone, "tune:steps=1:batch=4").fit(images / 255, list("aabb")).save(tmp_path / "c.npz")
    stored = storage.read_arrays(tmp_path / "c.npz", "classifier")[1]
    (vote,), (vectors,) = (
        [x for name, x in stored.items() if name.endswith(end)] for end in ("vote", "vectors")
    )
    z = unit(vectors[:, 0])
    assert vote == pytest.approx((z @ z.T)[np.triu_indices(4, 1)].mean() ** 2, abs=1e-4) and vote < 0.9


@pytest.mark.parametrize(("size", "read"), [(12, 16), (18, 20)])
def test_the_tuned_network_reads_upright_zooms_a_third_larger_up_to_the_backbones_size(size, read):
    backbone = build_backbone(BackboneConfig("conv4", widths=(8,), image_size=20))
    photo = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    tune = Tune(size=size).bind(Resources(backbone=backbone))
    rows = tune._seen(nnx.state(backbone, _TUNED), Rows.of(np.ones((1, 1, 8)), pixels=photo[None]))
    zooms = [
        Image.fromarray(photo[m : 20 - m, m : 20 - m]).resize((read, read), Image.BILINEAR) for m in (0, 2, 4)
    ]
    for found, each in zip(rows.readouts, jax.jit(backbone.readouts)(np.stack(zooms) / 255), strict=True):
        np.testing.assert_allclose(found[0], each.mean(0), atol=5e-3)


def test_sizes_are_rounded_to_whole_patches():
    backbone = build_backbone(BackboneConfig("vit", (8, 8), "token", image_size=32, patch=8, grid=4))
    images = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
    odd, whole = (
        Classifier(backbone, f"tune:steps=1:batch=4:size={size}")
        .fit(images[:4], list("aabb"))
        .probabilities(images)
        for size in (17, 18)
    )
    np.testing.assert_array_equal(odd, whole)
