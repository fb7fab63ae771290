"""The Shared Object Concentrator, or SOC (Luo et al. 2021, section 4.2), as a learner."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, Self

from jaxtyping import Array, Float, Int

from fsljax.core.registry import register
from fsljax.core.settings import Fraction
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.soc import match_crops, soc_weights
from fsljax.methods.soc_search import floats_held, shared_features

_DISCOUNTS = (0.4, 0.6, 0.8, 1.0)  # The values of α and β that `auto` tries.


class Shared(NamedTuple):
    """The vectors ω that each class's images have in common, the most shared first, and their weights."""

    omega: Float[Array, "way crop dim"]
    weights: Float[Array, "way crop"]


@register("soc")
class Soc(Learner):
    """SOC matches a query's crops with the content that a class's images share."""

    alpha: Fraction = 0.8  # The discount on each successive shared vector.
    beta: Fraction = 0.8  # The discount on each successive match.
    search: Literal["auto", "exact", "iterative"] = "auto"
    reference: bool = False  # Follows the authors' code where it departs from their paper.
    needs = Needs(views=True, solver=False)
    normalizes = True
    implies: ClassVar = {"views": "crops"}
    authors: ClassVar = {"alpha": 1.0, "reference": True}

    def fit(self, task: Task) -> Shared:
        def shared(views: Array, mask: Array) -> Array:
            real = None if task.even else mask
            return shared_features(views, mask=real, search=self.search, reference=self.reference)[0]

        _, crops, dim = task.support.views.shape
        _, most_shots = task.buckets[0]
        omega = task.map_classes(shared, floats_held(most_shots, crops, dim, self.search))
        return Shared(omega, soc_weights(task.shots, crops, alpha=self.alpha, beta=self.beta))

    def score(self, state: Shared, query: Rows) -> Scores:
        return match_crops(*state, query.views, beta=self.beta, reference=self.reference).scores

    def explain(self, state: Shared, query: Rows) -> Int[Array, "query way"]:
        return match_crops(*state, query.views, beta=self.beta, reference=self.reference).query_crop

    def candidates(self, shot: int) -> Sequence[Self]:
        alphas = _DISCOUNTS if shot > 1 else [self.alpha]
        return [self.replace(alpha=alpha, beta=beta) for alpha in alphas for beta in _DISCOUNTS]
