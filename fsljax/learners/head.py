"""The cosine classifier that TCPR's authors train on each support set."""

from typing import Annotated, ClassVar

from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive
from fsljax.learners.contract import Learner, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.cosine_head import train_cosine_head


@register("head")
class CosineHeadLearner(Learner):
    """Trains TCPR's cosine classifier on the support."""

    epochs: Annotated[int, Between(1, 10_000)] = 100
    scale: Positive = 5.0
    learning_rate: Positive = 0.01
    authors_imply: ClassVar = {"transform": "power"}

    def fit(self, task: Task) -> Float[Array, "way dim"]:
        # The features are not normalised here: the transform has decided on their length.
        return train_cosine_head(
            task.support.features,
            task.labels,
            task.way,
            task.key,
            epochs=self.epochs,
            batch_size=4,
            scale=self.scale,
            learning_rate=self.learning_rate,
        )

    def score(self, state: Float[Array, "way dim"], query: Rows) -> Scores:
        return query.features @ state.T
