"""What objectives that train on episodes share."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from fsljax.config import ObjectiveConfig, TrainConfig
from fsljax.core.errors import UserError
from fsljax.core.settings import Count, Several
from fsljax.learners import Learner, Rows, Task
from fsljax.learners.driver import answer
from fsljax.training.objective import Metrics, classification


@dataclass
class EpisodicConfig(ObjectiveConfig):
    way: Several = 5
    shot: Count = 5
    queries: Count = 15

    def episode(self) -> tuple[int, int]:
        return self.way, self.shot + self.queries

    def check(self, stage: TrainConfig, earlier: ObjectiveConfig) -> None:
        if stage.batch_size % (size := self.way * (self.shot + self.queries)):
            raise UserError(f"batch_size ({stage.batch_size}) must hold whole episodes of {size} images.")

    def scores(
        self, learner: Learner, views: Float[Array, "batch view dim"], key: PRNGKeyArray
    ) -> Float[Array, "episode query way"]:
        """Through the `fit` and `score` that evaluation uses. A batch holds its episodes class by class."""
        labels = jnp.repeat(jnp.arange(self.way), self.shot)

        def rows(x: Float[Array, "way image view dim"]) -> Rows:
            x = x.reshape(-1, *x.shape[2:])
            return Rows(x, x.mean(1), jnp.full((*x.shape[:2], 4), jnp.nan), jnp.ones(len(x), bool))

        def one(episode: Array, key: PRNGKeyArray) -> Array:
            support, query = map(rows, jnp.split(episode, [self.shot], 1))
            return answer(
                learner, Task(support, labels, key, query, self.way, ((self.way, self.shot),), True)
            )

        episodes = views.reshape(-1, *self.episode(), *views.shape[1:])
        return jax.vmap(one)(episodes, jax.random.split(key, len(episodes)))


def episode_classification(logits: Float[Array, "episode image way"]) -> Metrics:
    """Of images that come class by class, as many of each."""
    _, images, way = logits.shape
    return classification(logits, jnp.broadcast_to(jnp.arange(images) // (images // way), logits.shape[:2]))
