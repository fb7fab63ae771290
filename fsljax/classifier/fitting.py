"""`Method.scores` in two halves: what depends on the support alone is done once, and queries come later.

An episode pads every class to the largest. Here photos stay in one flat list, so that a class of thousands
among a thousand small ones costs only its own features.
"""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from fsljax.classifier.photos import class_sums, unit
from fsljax.core.parts import Choice
from fsljax.evaluation.classifiers import Problem
from fsljax.evaluation.method import Method, pool_views
from fsljax.evaluation.transforms import Task
from fsljax.methods.soc import match_crops, soc_weights
from fsljax.methods.soc_search import AUTO_TUPLES, shared_features

logger = logging.getLogger(__name__)

_BLOCK = 64  # Rows in every call to JAX: one shape compiles once, and rounds alike in any batch.
_PADDED_ROWS = 4096  # Padding up to this many rows is too cheap to avoid.
_pool = jax.jit(pool_views)


class Scored(NamedTuple):
    scores: Float[np.ndarray, "query way"]
    crops: Int[np.ndarray, "query way"] | None = None  # The query's crop that counted most, if one did.


class _Support(NamedTuple):
    features: Float[np.ndarray, "photo *crop dim"]  # Transformed; zero where not kept.
    labels: Int[np.ndarray, " photo"]
    kept: Bool[np.ndarray, " photo"]

    def rows(self) -> list[Int[np.ndarray, " shot"]]:
        rows = np.flatnonzero(self.kept)
        return np.split(rows, np.flatnonzero(np.diff(self.labels[rows])) + 1)


Scorer = Callable[[np.ndarray], Scored]


def fit(
    method: Method,
    features: Float[np.ndarray, "photo view dim"],
    labels: Int[np.ndarray, " photo"],
    bank: Float[np.ndarray, "base dim"],
    kept: Bool[np.ndarray, " photo"] | None = None,
) -> Scorer:
    """A function of raw query features [query, view, dim]. `labels` is sorted, and each class keeps a photo.

    Its scores are those of `Method.scores`, up to a constant for each query. Photos that are not `kept`
    become padding, so that all folds of a cross-validation share their compilations.
    """
    kept = np.ones(len(labels), bool) if kept is None else kept
    features = features * kept[:, None, None]
    pooled = jnp.asarray(_in_blocks(_pool, features))
    transform = method.transform(Task(pooled, jnp.zeros((0, bank.shape[1])), jnp.asarray(bank)))

    def prepared(x: np.ndarray) -> np.ndarray:
        return _in_blocks(transform, x if method.classifier.part.per_crop else _in_blocks(_pool, x))

    fitter = _FITTERS.get(method.classifier.name, _refit_each_time)
    score = fitter(method.classifier, _Support(prepared(features), labels, kept))
    return lambda query: score(prepared(query))


def _prototypes(_: Choice, support: _Support) -> Scorer:
    prototypes = unit(class_sums(unit(support.features), support.labels))
    return lambda x: Scored(unit(x) @ prototypes.T)


def _euclidean(_: Choice, support: _Support) -> Scorer:
    means = class_sums(unit(support.features), support.labels)
    means /= np.bincount(support.labels, support.kept)[:, None]
    return lambda x: Scored(2 * unit(x) @ means.T - (means**2).sum(1))


def _trained(classifier: Choice, support: _Support) -> Scorer:
    """The scores are affine in the query, so those of the origin and the axes are the trained weights."""
    dim = support.features.shape[-1]
    probes = np.eye(dim + 1, dim, dtype=np.float32)
    answers = _refit_each_time(classifier, support)(probes).scores.astype(np.float64)
    weights, intercept = answers[:-1] - answers[-1], answers[-1]
    return lambda x: Scored((x if classifier.name == "head" else unit(x)) @ weights + intercept)


def _soc(classifier: Choice, support: _Support) -> Scorer:
    alpha, beta, search, reference = (classifier[name] for name in ("alpha", "beta", "search", "reference"))
    crops, classes, shared = support.features.shape[1], support.rows(), []
    for rows in classes:
        # Large classes are padded to a power of two, so that their sizes need few compilations.
        plain = search == "exact" or max(crops, 2) ** len(rows) <= AUTO_TUPLES
        padded = np.resize(rows, len(rows) if plain else 2 ** (len(rows) - 1).bit_length())
        mask = None if plain else np.arange(len(padded)) < len(rows)
        shared.append(
            shared_features(support.features[padded], mask=mask, search=search, reference=reference)
        )
    omega = jnp.asarray(np.stack([vectors for vectors, _ in shared]))
    weights = soc_weights(np.array([len(rows) for rows in classes]), crops, alpha=alpha, beta=beta)

    def match(x: np.ndarray) -> Any:
        return match_crops(omega, weights, x, beta=beta, reference=reference)[:2]

    return lambda x: Scored(*_in_blocks(match, x))


def _refit_each_time(classifier: Choice, support: _Support) -> Scorer:
    """Serves any classifier, as an episode in which no class is far above the mean size."""
    sizes = np.bincount(support.labels)
    shot = min(sizes.max(), -(-max(4 * sizes.sum(), _PADDED_ROWS) // len(sizes)))
    if shot < sizes.max() and support.kept.all():
        logger.warning("%s learns from at most %d photos of a class. proto uses all.", classifier.name, shot)
    classes = support.rows()
    features = jnp.asarray(support.features[np.stack([np.resize(rows, shot) for rows in classes])])
    mask = jnp.asarray(np.arange(shot) < np.array([len(rows) for rows in classes])[:, None])
    return lambda x: Scored(
        np.asarray(classifier(Problem(features, jnp.asarray(x), mask, jax.random.key(0))))
    )


_FITTERS = {
    "proto": _prototypes,
    "euclidean": _euclidean,
    "head": _trained,
    "logistic": _trained,
    "soc": _soc,
}


def _in_blocks(function: Callable[[Any], Any], x: np.ndarray) -> Any:
    results = []
    for start in range(0, len(x), _BLOCK):
        block = np.zeros((_BLOCK, *x.shape[1:]), np.float32)
        block[: len(x) - start] = x[start : start + _BLOCK]
        results.append(jax.device_get(function(jnp.asarray(block))))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[: len(x)], *results)
