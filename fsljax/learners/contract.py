"""The interface that every few-shot method implements.

Evaluation, validation during training, `predict` and saved classifiers all use a method through it. A
`Learner` fits a state to a task's support set, and then scores queries with that state. A `Transform` changes
the features before the learner sees them, and `TransformedLearner` joins the two. `driver.py` runs them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from fsljax.core.parts import Part
from fsljax.core.registry import Registry
from fsljax.learners.task import UNDECLARED, Rows, Task
from fsljax.models import Backbone

Scores = Float[Array, "query way"]


class Needs(NamedTuple):
    """Declares which optional inputs a learner or a transform uses, and how it may be scheduled.

    The caller prepares only what is declared. `a | b` combines the needs of two parts.
    """

    views: bool = False  # Uses the feature of each view, and not only the pooled feature.
    readouts: bool = False  # Uses `Rows.readouts`, the features of several layers of the backbone.
    pixels: bool = False  # Uses `Rows.pixels` and `given.backbone`. Episodes then run one at a time.
    queries: bool = False  # Uses `Task.query` in `fit`, which makes the method transductive.
    bank: bool = False  # Uses `given.bank`, the features of the base (training) classes.
    validation: bool = False  # Is replaced by the one of its `candidates` that is best on validation classes.
    # May run a long loop or call a LAPACK routine, so calls must not overlap. False promises neither, and
    # lets a CPU run small chunks of episodes in parallel threads.
    solver: bool = True
    trained: bool = False  # Uses `given.trained`, which an objective has trained from `first_weights`.

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(*(ours or theirs for ours, theirs in zip(self, other, strict=True)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Resources:
    """The resources that all episodes share. A learner finds them in `self.given`.

    They are not batched by `vmap`, and are not part of the fitted state. An array or a backbone that `Needs`
    does not ask for is None.
    """

    bank: Float[Array, "base dim"] = UNDECLARED  # Raw features of the base classes' images.
    bank_labels: Int[Array, " base"] = UNDECLARED
    backbone: Backbone = UNDECLARED
    bank_way: int = dataclasses.field(default=0, metadata={"static": True})  # The number of base classes.
    trained: Mapping[str, Array] = UNDECLARED  # Learner weights that were trained with the backbone.


class Estimator(Part):
    """The base class of `Learner` and `Transform`: a part of a method that is fitted to each task."""

    needs: ClassVar[Needs] = Needs()
    given: ClassVar[Resources] = Resources()
    traced: ClassVar[tuple[str, ...]] = ("given",)

    def fit(self, task: Task) -> Any:
        """Returns the state fitted to one task, which must be a pytree of arrays.

        This method runs under `jit` and `vmap`.
        """
        return ()

    def bind(self, given: Resources) -> Self:
        """Returns a copy that holds the shared resources in `given`.

        This method is called once, outside `jit`. Override it to resolve a default that depends on the bank.
        """
        return self.replace(given=given)

    def first_weights(self, dim: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns the initial values of `given.trained`, for features of width `dim`.

        Each value is a vector or a matrix, and each name begins with the name of this part.
        """
        return {}

    def candidates(self, shot: int) -> Sequence["Estimator"]:
        """Returns the alternatives to this part that `auto` compares on validation classes."""
        return ()


class Learner(Estimator):
    """A few-shot classifier."""

    kinds = Registry("classifier")
    # True if the learner scales features to unit length itself, so that the `l2` transform can be skipped.
    normalizes: ClassVar[bool] = False
    # True if the softmax of the scores is already roughly calibrated. Temperature scaling then starts there.
    logits: ClassVar[bool] = False

    def score(self, state: Any, query: Rows) -> Scores:
        """Returns a score for each query and class. The class with the highest score is the prediction.

        A class that has no support row may get any score, because the driver replaces it with -inf.
        """
        raise NotImplementedError

    def explain(self, state: Any, query: Rows) -> Int[Array, "query way"] | None:
        """Returns the index of the query's view that counted most for each class, or None if none did."""
        return None

    def familiarity(self, state: Any, query: Rows) -> Float[Array, " query"] | None:
        """Returns an in-distribution score, which is low for a query that belongs to none of the classes.

        If this method returns None, `predict` uses the query's largest cosine with a class mean.
        """
        return None

    def stand_in(self) -> "Learner | None":
        """Returns a cheaper learner for `predict` to cross-validate in place of this one, or None.

        The scores of the two learners must have the same scale.
        """
        return None


class Transform(Estimator):
    """A transformation of the features, applied before a classifier sees them."""

    kinds = Registry("transform")
    only_normalizes: ClassVar[bool] = False  # True if `apply` does nothing but scale to unit length.

    def apply(self, state: Any, rows: Rows) -> Rows:
        """Returns the transformed rows, usually as `rows.mapped(function)`."""
        raise NotImplementedError


class TransformedLearner(Learner):
    """A learner that applies a transform, and then passes the result to a classifier."""

    transform: Transform
    classifier: Learner
    traced = ("transform", "classifier")

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        return self.transform.needs | self.classifier.needs

    @property
    def logits(self) -> bool:  # type: ignore[override]
        return self.classifier.logits

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.classifier.name

    def bind(self, given: Resources) -> Self:
        return self.replace(transform=self.transform.bind(given), classifier=self.classifier.bind(given))

    def fit(self, task: Task) -> Any:
        state = self.transform.fit(task)
        # `task.query` is None unless the method is transductive.
        support, query = (rows and self._apply(state, rows) for rows in (task.support, task.query))
        task = dataclasses.replace(task, support=support, query=query)
        return {"transform": state, "classifier": self.classifier.fit(task)}

    def score(self, state: Any, query: Rows) -> Scores:
        return self.classifier.score(state["classifier"], self._apply(state["transform"], query))

    def explain(self, state: Any, query: Rows) -> Int[Array, "query way"] | None:
        return self.classifier.explain(state["classifier"], self._apply(state["transform"], query))

    def familiarity(self, state: Any, query: Rows) -> Float[Array, " query"] | None:
        return self.classifier.familiarity(state["classifier"], self._apply(state["transform"], query))

    def stand_in(self) -> Learner | None:
        cheaper = self.classifier.stand_in()
        return self.replace(classifier=cheaper) if cheaper else None

    def _apply(self, state: Any, rows: Rows) -> Rows:
        redundant = self.transform.only_normalizes and self.classifier.normalizes
        return rows if redundant else self.transform.apply(state, rows)
