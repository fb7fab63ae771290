"""The default of `predict`. docs/predict.md gives the evidence for each of its choices."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.discriminant import Discriminant, fit_discriminant, layer_weights, likeness
from fsljax.methods.sphere import normalize

_SHARPNESS = 7.5  # With one photo a class, this makes the softmax of the scores about as sure as it is right.


class Adapted(NamedTuple):
    layers: Float[Array, " layer"]  # The weight of each.
    discriminant: Discriminant


@register("adapt")
class Adapt(Learner):
    """A discriminant on several layers, which discounts what varies within the support's classes."""

    shrinkage: Positive = 0.001
    needs, normalizes, logits = Needs(readouts=True), True, True
    implies: ClassVar = {"views": "whole"}

    def fit(self, task: Task) -> Adapted:
        # Of the backbone's own feature: after a transform that centres it, no photos are alike.
        prior = likeness(task.support.readouts[-1], task.labels) / 2
        weights = layer_weights(_layers(task.support), task.labels, task.way, prior)
        x = _joined(task.support, weights)
        return Adapted(weights, fit_discriminant(x, task.labels, task.way, self.shrinkage))

    def score(self, state: Adapted, query: Rows) -> Scores:
        # Ratios of distances, not differences: a query that is far from every class is sure of none.
        to_classes, _ = state.discriminant.distances(_joined(query, state.layers))
        # The more layers share a distance, the less it varies, and the more a small lead means.
        return -_SHARPNESS * state.layers.sum() ** 0.25 * jnp.log(to_classes)

    def familiarity(self, state: Adapted, query: Rows) -> Float[Array, " query"]:
        # An odd photo of a known class is far from its mean too, but further still from the centre.
        to_classes, to_centre = state.discriminant.distances(_joined(query, state.layers), shrunk=False)
        expected = 1 + 1 / jnp.maximum(state.discriminant.shots, 1)  # A mean of few photos is itself off.
        return -(to_classes / expected).min(1) / jnp.sqrt(to_centre)


def _layers(rows: Rows) -> list[Float[Array, "row _"]]:
    # The last readout is the feature, before the method's transform has acted on it.
    return [normalize(x) for x in (*rows.readouts[:-1], rows.features)]


def _joined(rows: Rows, weights: Float[Array, " layer"]) -> Float[Array, "row dim"]:
    return jnp.concatenate([x * jnp.sqrt(w) for x, w in zip(_layers(rows), weights, strict=True)], axis=1)
