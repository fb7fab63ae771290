"""`adapt`, the default method of `predict`: linear discriminant analysis on several layers of a backbone.

The backbone stays frozen, and everything is estimated from the support set:

1. An image is described by several vectors, called layers here: summaries of intermediate feature maps (see
   `models/readouts.py`), a colour histogram if the views give one, and last the backbone's output feature.
   Each is scaled to unit length.
2. Each layer gets a weight that says how well it separates the support's classes, relative to the output
   feature. Early layers help on images that are unlike natural photos, but can be distracted by backgrounds.
3. The weighted layers are concatenated, and a Gaussian classifier with one shared, shrunk covariance is
   fitted to them (see `methods/discriminant.py`).
4. A query's score for a class falls with the logarithm of its Mahalanobis distance to that class.

docs/results.md gives the evidence for these choices.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.discriminant import Discriminant, fit_discriminant, layer_weights, likeness
from fsljax.methods.name_evidence import NameEvidence
from fsljax.methods.sphere import normalize

# At one shot, this value makes the confidence of the scores' softmax about equal to its accuracy.
_INVERSE_TEMPERATURE = 7.5


class Adapted(NamedTuple):
    """The fitted state of `Adapt`."""

    layers: Float[Array, " layer"]  # The weight of each layer's squared distances. The last is 1.
    discriminant: Discriminant
    names: NameEvidence | None = None  # Only the subclass in `joint.py` uses the class names.


@register("adapt")
class Adapt(Learner):
    """Fits a linear discriminant to several layers of the backbone."""

    shrinkage: Positive = 0.001  # The share of the total variance that is added to the covariance's diagonal.
    needs = Needs(readouts=True)
    normalizes = True  # It scales the features to unit length itself, so no transform needs to.
    logits = True  # The softmax of its scores is a probability.
    implies: ClassVar = {"views": "focus"}  # The method `adapt` stands for `focus+adapt`.

    def fit(self, task: Task) -> Adapted:
        weights = weigh_layers(task.support, task)
        x = concatenated(task.support, weights)
        return Adapted(weights, fit_discriminant(x, task.labels, task.way, self.shrinkage))

    def vectors(self, state: Adapted, rows: Rows) -> Float[Array, "row dim"]:
        """Returns the vectors that the discriminant classifies."""
        return concatenated(rows, state.layers)

    def score(self, state: Adapted, query: Rows) -> Scores:
        to_classes, _ = state.discriminant.distances(self.vectors(state, query))
        # The logarithm makes the softmax depend on ratios of distances and not on their differences, so a
        # query that is far from every class gets low confidence. A distance that is summed over more layers
        # varies less, so a small lead means more, and the scale grows with the layers' total weight. The
        # exponent is empirical.
        return -_INVERSE_TEMPERATURE * state.layers.sum() ** 0.25 * jnp.log(to_classes)

    def familiarity(self, state: Adapted, query: Rows) -> Float[Array, " query"]:
        """Returns -d² / c, where d is the distance to the nearest class, and c that to the support's mean.

        An image of an unknown class has a large d. So has an unusual image of a known class, such as a
        blurred one, but that is far from the whole support too. Dividing by c partly forgives it.
        """
        to_classes, to_centre = state.discriminant.distances(self.vectors(state, query), shrunk=False)
        # The error of a mean of n images inflates the expected squared distance to it by 1 + 1/n.
        expected = 1 + 1 / jnp.maximum(state.discriminant.shots, 1)
        return -(to_classes / expected).min(1) / jnp.sqrt(to_centre)


def weigh_layers(support: Rows, task: Task) -> Float[Array, " layer"]:
    """Returns the weight of each layer of `support`, whose rows have the task's labels."""
    # With few shots, a prior decides the weights: the more alike the output feature finds all the images, the
    # more the earlier layers count. The prior uses the untransformed feature, because a transform that
    # centres the features would drive their mean cosine to zero. The halving is empirical.
    prior = likeness(support.untransformed, task.labels) / 2
    return layer_weights(_layers(support), task.labels, task.way, prior)


def _layers(rows: Rows) -> list[Float[Array, "row _"]]:
    """Returns the intermediate readouts and then the output feature, each at unit length."""
    # `rows.features` is used, and not `rows.untransformed`, so that the method's transform has an effect.
    return [normalize(x) for x in (*rows.intermediate, rows.features)]


def concatenated(rows: Rows, weights: Float[Array, " layer"]) -> Float[Array, "row dim"]:
    """Concatenates the layers, scaled so that each one's squared distances are multiplied by its weight."""
    return jnp.concatenate([x * jnp.sqrt(w) for x, w in zip(_layers(rows), weights, strict=True)], axis=1)
