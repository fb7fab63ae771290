"""Self-training: a learner is fitted to the support and to the unlabelled images that it can place.

`SelfTrained` does this for any inductive learner and a fixed pile of unlabelled images, and is inductive
itself. The method `self-train` is the same for `adapt`, with an episode's queries as the pile.

A fit is far too sure of the images that it was fitted to, whether their pseudo-labels are right or not. The
pile is therefore cross-validated too, and a query that is one of its images gets the held-out scores. Queries
are recognised by their features, so an exported classifier does the same.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.adapt import Adapt, weigh_layers
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.driver import padded
from fsljax.learners.task import UNDECLARED, Rows, Task
from fsljax.methods.prototypes import squared_distances
from fsljax.methods.pseudo_labels import pseudo_labels, whitened_cosines
from fsljax.methods.sphere import normalize

FOLDS = 5
_SMALLEST_PILE = 128  # Smaller piles are padded to this size, since compiling takes longer than fitting them.
_MOST_SEEDS = 1024  # At most this many support rows, or one for each class, seed the pseudo-labels.
# A query counts as an image of the pile within this share of the squared distance from that image to the
# nearest one that was not held out with it. That allows for another decoder or precision.
_SAME_IMAGE = 0.1
# The fit to the support alone has this share in the scores. That limits the harm of wrong pseudo-labels.
_SUPERVISED_SHARE = 0.3


class HeldOutPile(NamedTuple):
    """The answers for the pile's images, each from a fit that did not see the image."""

    centre: Float[Array, " dim"]  # The features are measured from here, which keeps small distances precise.
    features: Float[Array, "pile dim"]
    radii: Float[Array, " pile"]  # The squared distance within which a query is this image.
    scores: Float[Array, "pile way"]
    familiarity: Float[Array, " pile"]

    def matches(self, query: Rows) -> Float[Array, "query pile"]:
        """Returns for each query a one-hot row that marks its image in the pile, or zeros if it has none."""
        distances = squared_distances(normalize(query.features) - self.centre, self.features)
        inside = distances < self.radii
        nearest = jnp.where(inside, distances, jnp.inf).min(1, keepdims=True)
        found = (inside & (distances <= nearest)).astype(jnp.float32)
        return found / jnp.maximum(found.sum(1, keepdims=True), 1)  # Identical images share the row.


class SelfTrainedState(NamedTuple):
    """The fitted state of `SelfTrained`."""

    learner: PyTree  # The wrapped learner's state.
    supervised: PyTree  # Its state when fitted to the support alone.
    labels: Int[Array, " pile"]  # The pseudo-labels. An image that was not used has -1.
    held_out: HeldOutPile


class SelfTrained(Learner):
    """Fits `learner` to the support and to the images of `pile` that get a pseudo-label.

    The pseudo-labels are made anew in each fit. Cross-validating this learner therefore tests only true
    labels, and a held-out label has no part in the pseudo-labels.
    """

    learner: Learner
    pile: Rows
    # Images with the same number are held out together. Near copies should share one.
    groups: Int[ArrayLike, " pile"]
    folds: Int[ArrayLike, ""] = FOLDS  # It is traced, so that the stand-in needs no compilation of its own.
    traced = ("learner", "pile", "groups", "folds")

    @classmethod
    def wrapping(cls, learner: Learner, pile: Rows, groups: Int[np.ndarray, " pile"]) -> Self:
        """Wraps a bound learner, and pads the pile so that piles of similar size share a compiled program."""
        size = padded(max(len(pile), _SMALLEST_PILE))
        pile, groups = jax.tree.map(
            lambda x: np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1)),
            (pile, groups.astype(np.int32)),
        )
        return cls(learner=learner, pile=pile, groups=groups, folds=np.int32(FOLDS))

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        return self.learner.needs._replace(solver=True)

    @property
    def logits(self) -> bool:  # type: ignore[override]
        return self.learner.logits

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.learner.name

    def fit(self, task: Task) -> SelfTrainedState:
        learner, pile = self.learner, self.pile
        first = learner.fit(task)
        labels = _label_pile(task, pile, self._logits(first, task))
        # Without folds, no image is in any, and the only pass of the loop below is the last.
        folds = jnp.where(jnp.asarray(self.folds) > 0, jnp.asarray(self.groups) % FOLDS, -1)

        def fit_without(fold: Array, found: tuple[PyTree, Array, Array]) -> tuple[PyTree, Array, Array]:
            _, scores, familiarity = found
            held = (folds == fold) & pile.real
            state = learner.fit(_enlarged(task, pile, jnp.where(held, -1, labels)))
            scores = jnp.where(held[:, None] & task.present, learner.score(state, pile), scores)
            if (own := learner.familiarity(state, pile)) is not None:
                familiarity = jnp.where(held, own, familiarity)
            return state, scores, familiarity

        # The last pass holds nothing out, and leaves the final state.
        shapes = jax.eval_shape(learner.fit, _enlarged(task, pile, labels))
        empty = jax.tree.map(jnp.zeros_like, shapes), jnp.zeros((len(pile), task.way)), jnp.zeros(len(pile))
        state, scores, familiarity = jax.lax.fori_loop(0, self.folds + 1, fit_without, empty)

        centre = normalize(pile.features).sum(0) / jnp.maximum(pile.real.sum(), 1)
        features, support = (normalize(rows.features) - centre for rows in (pile, task.support))
        other_folds = pile.real & (folds[:, None] != folds)
        nearest = jnp.minimum(
            squared_distances(features, features).min(1, where=other_folds, initial=jnp.inf),
            squared_distances(features, support).min(1, where=task.support.real, initial=jnp.inf),
        )
        radii = jnp.where(pile.real & (folds >= 0), _SAME_IMAGE * nearest, -1)
        held_out = HeldOutPile(centre, features, radii, scores, familiarity)
        return SelfTrainedState(learner=state, supervised=first, labels=labels, held_out=held_out)

    def score(self, state: SelfTrainedState, query: Rows) -> Scores:
        matches = state.held_out.matches(query)
        scores = self.learner.score(state.learner, query)
        # A product picks out the rows, since an ONNX export cannot index by the image.
        scores = jnp.where(matches.sum(1, keepdims=True) > 0, matches @ state.held_out.scores, scores)
        supervised = self.learner.score(state.supervised, query)
        return (1 - _SUPERVISED_SHARE) * scores + _SUPERVISED_SHARE * supervised

    def familiarity(self, state: SelfTrainedState, query: Rows) -> Float[Array, " query"] | None:
        familiarity = self.learner.familiarity(state.learner, query)
        if familiarity is None:
            return None
        matches = state.held_out.matches(query)
        return jnp.where(matches.sum(1) > 0, matches @ state.held_out.familiarity, familiarity)

    def stand_in(self) -> Self:
        """Returns a copy that skips the pile's cross-validation, which changes no support photo's score."""
        return self.replace(folds=np.int32(0))

    def _logits(self, state: PyTree, task: Task) -> Float[Array, "pile way"]:
        """Returns the wrapped learner's scores for the pile, on the scale of logits."""
        scores = jnp.where(task.present, self.learner.score(state, self.pile), 0)
        if not self.learner.logits:
            # Scores of an unknown scale are given a standard deviation of 2 over the classes, as is typical.
            variance = scores.var(1, where=task.present).mean(where=self.pile.real)
            scores = 2 * scores * jax.lax.rsqrt(variance + 1e-20)
        return jnp.where(task.present, scores, -jnp.inf)


@register("self-train")
class SelfTrain(Learner):
    """Fits `adapt` to the support and to pseudo-labelled queries, as `predict --unlabelled` does."""

    shrinkage: Positive = Adapt.shrinkage
    needs = Needs(readouts=True, queries=True)
    normalizes = True
    logits = True
    implies: ClassVar = Adapt.implies

    def fit(self, task: Task) -> SelfTrainedState:
        return self._with_pile(task.query).fit(dataclasses.replace(task, query=UNDECLARED))

    def score(self, state: SelfTrainedState, query: Rows) -> Scores:
        return self._with_pile(query).score(state, query)

    def familiarity(self, state: SelfTrainedState, query: Rows) -> Float[Array, " query"] | None:
        return self._with_pile(query).familiarity(state, query)

    def _with_pile(self, query: Rows) -> SelfTrained:
        # The folds follow the features, so that the order of the queries changes no answer.
        direction = jnp.sin(jnp.arange(1, query.features.shape[1] + 1))  # Any fixed direction would do.
        keys = jnp.where(query.real, normalize(query.features) @ direction, jnp.inf)
        groups = jnp.sort(keys).searchsorted(keys)
        return SelfTrained(learner=Adapt(shrinkage=self.shrinkage), pile=query, groups=groups)


def _label_pile(task: Task, pile: Rows, logits: Float[Array, "pile way"]) -> Int[Array, " pile"]:
    """Returns the pseudo-label of each image of the pile, or -1."""
    seeds = _seeds(task)
    rows = _joined(task.support[seeds], pile)
    layers = [normalize(x) for x in (*rows.intermediate, rows.features)]
    weights = weigh_layers(task.support, task) if rows.readouts else jnp.ones(1)
    gram = sum(weight * x @ x.T for weight, x in zip(weights, layers, strict=True))
    return pseudo_labels(
        whitened_cosines(jnp.asarray(gram), rows.real),
        labels=jnp.pad(task.labels[seeds], (0, len(pile)), constant_values=-1),
        unlabelled=jnp.pad(pile.real, (len(seeds), 0)),
        prior=jnp.pad(logits, ((len(seeds), 0), (0, 0))),
    )[len(seeds) :]


def _seeds(task: Task) -> Int[Array, " seed"]:
    """Returns the indices of a bounded number of support rows, which are taken from the classes in turn."""
    rank_in_class = (task.labels >= 0).cumsum() - (task.shots.cumsum() - task.shots)[task.labels]
    order = jnp.argsort(jnp.where(task.labels < 0, len(task.labels) + 1, rank_in_class))
    return order[: max(_MOST_SEEDS, task.way)]


def _enlarged(task: Task, pile: Rows, labels: Int[Array, " pile"]) -> Task:
    """Returns the task with the pile in its support. An image that is labelled -1 becomes padding."""
    labels = jnp.concatenate([task.labels, labels])
    order = jnp.argsort(labels)
    return dataclasses.replace(
        task,
        support=_joined(task.support, pile)[order].only(labels[order] >= 0),
        labels=labels[order],
        buckets=((task.way, task.buckets[0][1] + len(pile)),),
        even=False,
    )


def _joined(first: Rows, second: Rows) -> Rows:
    return jax.tree.map(lambda *columns: jnp.concatenate(columns), first, second)
