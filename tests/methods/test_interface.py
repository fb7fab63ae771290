"""What every kernel promises to a caller with plain arrays."""

import jax
import numpy as np
import pytest

from fsljax import methods

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
SUPPORT, QUERY = rng.normal(size=(3, 4, 2, 24)), rng.normal(size=(6, 2, 24))

CLASSIFIERS = {
    "soc": methods.soc_scores,
    "prototypes": lambda s, q, mask: methods.prototype_scores(s[:, :, 0], q[:, 0], mask=mask),
    "euclidean": lambda s, q, mask: methods.euclidean_scores(s[:, :, 0], q[:, 0], mask=mask),
    "logistic": lambda s, q, mask: methods.logistic_scores(s[:, :, 0], q[:, 0], mask=mask),
    "head": lambda s, q, mask: methods.cosine_head_scores(s[:, :, 0], q[:, 0], KEY, mask=mask),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_scores_depend_on_neither_padding_nor_other_queries(name):
    classify = CLASSIFIERS[name]
    expected = jax.jit(classify)(SUPPORT[:, :2], QUERY, mask=None)

    # Two more images a class and an empty class, all NaN. Then the same with the other queries changed.
    mask = np.array([[1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]], bool)
    padded = np.full((4, 4, 2, 24), np.nan)
    padded[mask] = SUPPORT[:, :2].reshape(6, 2, 24)
    others = np.concatenate([np.full((5, 2, 24), np.nan), QUERY[:1]])
    mapped = jax.jit(jax.vmap(lambda s, q, mask: classify(s, q, mask=mask)))
    found, moved = np.asarray(mapped(np.stack([padded] * 2), np.stack([QUERY, others]), np.stack([mask] * 2)))

    np.testing.assert_allclose(found[:, :3], expected, atol=1e-4)
    assert (found[:, 3] == -np.inf).all()
    np.testing.assert_allclose(moved[-1], found[0], atol=1e-6)


def test_bfloat16_features_are_scored_in_float32():
    def scores(support, query):
        centroid = methods.task_centroid(support[0, :, 0], query[:, 0], k=3)
        moved = methods.remove_projection(query[:, 0], centroid)
        return moved, methods.soc_scores(support, query), methods.prototype_scores(support[:, :, 0], moved)

    halved = [x.astype(jax.numpy.bfloat16) for x in (SUPPORT[:, :2], QUERY)]
    widened = [x.astype(np.float32) for x in halved]
    for found, expected in zip(jax.jit(scores)(*halved), jax.jit(scores)(*widened), strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_every_kernel_traces_to_float32_from_float64_and_a_legacy_key():
    def everything(support, query, key, number):
        flat, base = support[:, :, 0], query[:, 0]
        return [
            methods.soc_scores(support, query, alpha=number, beta=1),
            methods.soc_scores(
                support, query, search="iterative", mask=np.ones((3, 4), bool), reference=True
            ),
            methods.foreground_scores(query, key, gamma=number),
            methods.remove_projection(flat, methods.task_centroid(flat[0], base, k=3, p=number)),
            methods.cosine_head_scores(flat, base, key, scale=number, learning_rate=number),
            methods.logistic_scores(flat, base, c=number),
            methods.prototype_scores(flat, base),
            methods.euclidean_scores(flat, base),
            methods.simpleshot(flat, base[0]),
            methods.z_normalize(flat),
            methods.power_transform(flat, number),
        ]

    with jax.enable_x64():
        results = jax.eval_shape(everything, SUPPORT, QUERY, jax.random.PRNGKey(0), np.float64(0.5))
    assert [str(result.dtype) for result in results] == ["float32"] * 11


def test_the_centroid_lowers_for_accelerators():
    centroids = jax.jit(jax.vmap(lambda s, base: methods.task_centroid(s, base, k=3), (0, None)))
    exported = jax.export.export(centroids, platforms=["tpu", "cuda"])(SUPPORT[:, :, 0], QUERY[:, 0])
    assert exported.mlir_module().count("stablehlo.while") == 1  # The bisection, and no loop over episodes.
