"""The classifier of Meta-Baseline (Chen et al. 2021)."""

from typing import ClassVar

from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.learners.prototypes import Prototypes
from fsljax.learners.task import Task


@register("meta-baseline")
class MetaBaselineLearner(Prototypes):
    """Scores the cosine with the mean of each class's raw features.

    The features are not normalised first, so a longer one counts for more in the mean.
    """

    normalizes = False
    implies: ClassVar = {"transform": "raw"}

    def fit(self, task: Task) -> Float[Array, "way dim"]:
        return task.class_means(task.support.features)
