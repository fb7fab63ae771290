"""`adapt` with more evidence: the layers of a second backbone, and the class names.

A classifier uses this learner in place of `adapt` if its backbone is a pair or reads text. It is still one
linear discriminant, whose vector has up to three parts:

1. The main backbone's layers, weighted as in `adapt`.
2. The companion's layers. They count for more if its output feature finds the support's images different from
   each other, which shows that they are of a kind that it knows.
3. The image's zero-shot logits for the class names. The discriminant then learns which names each class's
   images resemble, even if those are not their own.

The zero-shot logits are also added to the scores, with a weight that falls as the classes get more images.
Both uses of the names are scaled by the trust that `methods/name_evidence.py` learns from the support.

The constants were chosen on the five data sets that docs/results.md marks.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from fsljax.learners.adapt import Adapt, Adapted, concatenated, weigh_layers
from fsljax.learners.contract import Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.discriminant import fit_discriminant, likeness
from fsljax.methods.name_evidence import NameEvidence, trust_in_names
from fsljax.methods.sphere import normalize

_COMPANION_SHARE = 0.6  # Its share of the variance, if its features of the support are orthogonal.
_NAMES_SHARE = 0.4  # The variance of trusted names' logits, relative to that of all layers.
_FEW_CLASSES = 4  # That share is halved where the logits have only this many degrees of freedom.
_NAMES_WEIGHT = 0.5  # The weight of trusted names' logits in the scores, at one shot.
_DECAY = 0.6  # That weight falls with this power of the shots.
# Some names get high logits from every image. This share of a name's mean over the support is taken off.
_CENTRING = 0.8
_TINY = 1e-8


class JointAdapt(Adapt):
    """Fits a linear discriminant to the layers of one or two backbones, and to the class names' logits."""

    paired: bool = False  # Whether the first half of the readouts are a companion's. See `BackbonePair`.
    # The text feature of each class's name, times the model's logit scale. Any further rows are zero.
    texts: Float[ArrayLike, "name dim"] | None = None
    traced = ("texts",)

    def fit(self, task: Task) -> Adapted:
        weights = _weigh_pair(task) if self.paired else weigh_layers(task.support, task)
        x, names = concatenated(task.support, weights), None
        if self.texts is not None:
            names = _weigh_names(jnp.asarray(self.texts), task, layers_variance=_variance(x, task))
            x = _with_logits(x, names, task.support)
        return Adapted(weights, fit_discriminant(x, task.labels, task.way, self.shrinkage), names)

    def vectors(self, state: Adapted, rows: Rows) -> Float[Array, "row dim"]:
        x = super().vectors(state, rows)
        return x if state.names is None else _with_logits(x, state.names, rows)

    def score(self, state: Adapted, query: Rows) -> Scores:
        scores, names = super().score(state, query), state.names
        if names is None:
            return scores
        return scores + names.score_weight * (names.logits(query.untransformed) - _CENTRING * names.means)


def _weigh_pair(task: Task) -> Float[Array, " layer"]:
    """Returns the weights of the companion's layers and then the main backbone's."""
    support = task.support
    half = len(support.readouts) // 2
    companion = dataclasses.replace(
        support, readouts=support.readouts[:half], features=support.readouts[half - 1]
    )
    main = dataclasses.replace(support, readouts=support.readouts[half:])
    mean_cosine = jnp.sqrt(likeness(companion.features, task.labels))
    companion_share = _COMPANION_SHARE * (1 - mean_cosine) ** 2
    weights, total = [], jnp.zeros(())
    for rows, share in (companion, companion_share), (main, 1 - companion_share):
        own = weigh_layers(rows, task)
        weights.append(own * share / _variance(concatenated(rows, own), task))
        total += share * own.sum()
    # The discriminant ignores the weights' sum, but `Adapt.score` takes it for the number of layers in use.
    joined = jnp.concatenate(weights)
    return joined * total / joined.sum()


def _weigh_names(
    texts: Float[Array, "name dim"], task: Task, layers_variance: Float[Array, ""]
) -> NameEvidence:
    present = task.present[:, None]
    texts = jnp.pad(texts[: task.way], ((0, max(task.way - len(texts), 0)), (0, 0)))
    # What all names have in common says nothing about the class.
    directions = jnp.where(present, texts - texts.mean(0, where=present), 0)
    logits = normalize(task.support.untransformed) @ directions.T
    means = task.class_means(logits).mean(0, where=present)
    trust = trust_in_names(logits - means, task.labels, task.present)
    freedom = present.sum() - 1
    share = _NAMES_SHARE * jnp.minimum(trust, 1) * freedom / (freedom + _FEW_CLASSES)
    typical_shots = jnp.exp(jnp.log(jnp.maximum(task.shots, 1)).mean(where=task.present))
    return NameEvidence(
        directions=directions,
        means=means,
        trust=trust,
        layer_scale=jnp.sqrt(share * layers_variance / _variance(logits, task)),
        score_weight=_NAMES_WEIGHT * trust / typical_shots**_DECAY,
    )


def _with_logits(x: Float[Array, "row dim"], names: NameEvidence, rows: Rows) -> Float[Array, "row _"]:
    return jnp.concatenate([x, names.layer_scale * names.logits(rows.untransformed)], axis=1)


def _variance(x: Float[Array, "row dim"], task: Task) -> Float[Array, ""]:
    """Returns the variance of the support's rows, summed over the components."""
    return jnp.maximum(x.var(0, where=task.labels[:, None] >= 0).sum(), _TINY)
