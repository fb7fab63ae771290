"""The contract that evaluation, validation, `predict` and saved classifiers all hold a method to."""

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
    """All that a driver asks of a learner or a transform."""

    views: bool = False  # It compares single views, and not only their pooled feature.
    readouts: bool = False  # `Rows.readouts`.
    pixels: bool = False  # `Rows.pixels` and `given.backbone`. Episodes then run one at a time.
    queries: bool = False  # `Task.query`, which makes the method transductive.
    bank: bool = False  # `given.bank`.
    validation: bool = False  # It stands for its `candidates`, of which validation classes choose one.
    solver: bool = True  # It may loop long or call LAPACK. Without, a CPU runs small chunks side by side.
    trained: bool = False  # `given.trained`, which an objective has trained from `first_weights`.

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(*(ours or theirs for ours, theirs in zip(self, other, strict=True)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Given:
    """What all episodes share. It stays outside `vmap`, and outside the state."""

    bank: Float[Array, "base dim"] = UNDECLARED  # Raw features of the base classes' images.
    bank_labels: Int[Array, " base"] = UNDECLARED
    backbone: Backbone = UNDECLARED
    bank_way: int = dataclasses.field(default=0, metadata={"static": True})
    trained: Mapping[str, Array] = UNDECLARED  # The weights that the backbone carries, if any.


class Step(Part):
    """`fit` sees one task and returns a state, which must be arrays. It runs under `jit` and `vmap`."""

    needs: ClassVar[Needs] = Needs()
    given: ClassVar[Given] = Given()
    traced: ClassVar[tuple[str, ...]] = ("given",)

    def fit(self, task: Task) -> Any:
        return ()

    def bind(self, given: Given) -> Self:
        """Called once, outside `jit`. A setting whose default depends on the bank is resolved here."""
        return self.replace(given=given)

    def first_weights(self, dim: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Where `given.trained` starts: vectors and matrices, whose names begin with the part's."""
        return {}

    def candidates(self, shot: int) -> Sequence["Step"]:
        """What `auto` tries in its place on validation classes."""
        return ()


class Learner(Step):
    """A few-shot classifier."""

    kinds = Registry("classifier")
    normalizes: ClassVar[bool] = False  # It scales features to unit length itself, which spares `l2`.
    logits: ClassVar[bool] = False  # The softmax of its scores is about right, so calibration starts there.

    def score(self, state: Any, query: Rows) -> Scores:
        """The highest wins. Classes that have no support row may get any score."""
        raise NotImplementedError

    def explain(self, state: Any, query: Rows) -> Int[Array, "query way"] | None:
        """The view of each query that counted most for each class, if one did."""
        return None

    def familiarity(self, state: Any, query: Rows) -> Float[Array, " query"] | None:
        """Low for a query of none of the classes. Without it, `predict` takes a cosine with their means."""
        return None

    def stand_in(self) -> "Learner | None":
        """A cheaper learner with scores of the same scale, for `predict` to cross-validate in its place."""
        return None


class Transform(Step):
    """A change of the features, before a classifier sees them."""

    kinds = Registry("transform")
    only_normalizes: ClassVar[bool] = False

    def apply(self, state: Any, rows: Rows) -> Rows:
        """Most often `rows.mapped(function)`."""
        raise NotImplementedError


class Chain(Learner):
    """A transform and then a classifier."""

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

    def bind(self, given: Given) -> Self:
        return self.replace(transform=self.transform.bind(given), classifier=self.classifier.bind(given))

    def fit(self, task: Task) -> Any:
        state = self.transform.fit(task)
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
        return (cheaper := self.classifier.stand_in()) and self.replace(classifier=cheaper)

    def _apply(self, state: Any, rows: Rows) -> Rows:
        needless = self.transform.only_normalizes and self.classifier.normalizes
        return rows if needless else self.transform.apply(state, rows)
