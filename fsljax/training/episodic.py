"""The settings and helpers that are shared by the objectives that train on episodes."""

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
    """The base config of an objective whose batches consist of whole episodes."""

    way: Several = 5
    shot: Count = 5
    queries: Count = 15

    def episode(self) -> tuple[int, int]:
        return self.way, self.shot + self.queries

    def check(self, stage: TrainConfig, earlier: ObjectiveConfig) -> None:
        size = self.way * (self.shot + self.queries)
        if stage.batch_size % size:
            raise UserError(f"batch_size ({stage.batch_size}) must hold whole episodes of {size} images.")

    def scores(
        self, learner: Learner, views: Float[Array, "batch view dim"], key: PRNGKeyArray
    ) -> Float[Array, "episode query way"]:
        """Returns the scores of each episode's queries, from the same `fit` and `score` that evaluation uses.

        The batch holds one episode after another, and an episode holds one class after another. The first
        `shot` images of a class are its support, and the rest are its queries.
        """
        labels = jnp.repeat(jnp.arange(self.way), self.shot)

        def rows(x: Float[Array, "way image view dim"]) -> Rows:
            x = x.reshape(-1, *x.shape[2:])
            return Rows(
                views=x,
                features=x.mean(1),
                boxes=jnp.full((*x.shape[:2], 4), jnp.nan),
                real=jnp.ones(len(x), bool),
            )

        def one(episode: Array, key: PRNGKeyArray) -> Array:
            support, query = map(rows, jnp.split(episode, [self.shot], 1))
            task = Task(
                support=support,
                labels=labels,
                key=key,
                query=query,
                way=self.way,
                buckets=((self.way, self.shot),),
                even=True,
            )
            return answer(learner, task)

        episodes = views.reshape(-1, *self.episode(), *views.shape[1:])
        return jax.vmap(one)(episodes, jax.random.split(key, len(episodes)))


def episode_classification(logits: Float[Array, "episode image way"]) -> Metrics:
    """Returns the loss and accuracy for images that are ordered by class, with equally many in each."""
    _, images, way = logits.shape
    return classification(logits, jnp.broadcast_to(jnp.arange(images) // (images // way), logits.shape[:2]))
