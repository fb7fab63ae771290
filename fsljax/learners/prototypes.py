"""Classifiers that compare a query with each class's mean."""

from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.prototypes import cosines, squared_distances
from fsljax.methods.sphere import normalize


@register("proto")
class Prototypes(Learner):
    """Scores the cosine with each class's mean."""

    needs = Needs(solver=False)
    normalizes = True

    def fit(self, task: Task) -> Float[Array, "way dim"]:
        return task.class_means(normalize(task.support.features))

    def score(self, state: Float[Array, "way dim"], query: Rows) -> Scores:
        return cosines(query.features, state)


@register("euclidean")
class NearestMean(Prototypes):
    """Chooses the class with the nearest mean, by Euclidean distance."""

    def score(self, state: Float[Array, "way dim"], query: Rows) -> Scores:
        return -squared_distances(normalize(query.features), state)
