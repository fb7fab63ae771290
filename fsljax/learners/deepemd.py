"""DeepEMD (Zhang et al. 2020), with an image's views as the nodes of the transport problem."""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive
from fsljax.learners.contract import Learner, Needs, Scores
from fsljax.learners.task import Rows, Task
from fsljax.methods.damped_sgd import damped_sgd, shuffles
from fsljax.methods.sphere import normalize
from fsljax.methods.transport import best_flow

Nodes = Float[Array, "way view dim"]
_BATCH = 4
_FLOATS = 2**18  # The size of the simplex bases that are held at once, chosen to stay in a CPU's cache.


@register("deepemd")
class DeepEmdLearner(Learner):
    """DeepEMD scores the optimal transport between the views of a query and those of a class."""

    epochs: Annotated[int, Between(0, 10_000)] = 100  # For training the classes' nodes. Unused at one shot.
    learning_rate: Positive = 100.0
    scale: Positive = 12.5
    needs = Needs(views=True, solver=False)
    implies: ClassVar = {"views": "crops", "transform": "raw"}

    def fit(self, task: Task) -> Nodes:
        """Returns each class's nodes, which are the paper's structured fully connected layer.

        The nodes start as the class's mean of each view. With more than one shot, SGD then trains them on the
        support.
        """
        views, present = task.support.views, task.present
        start = task.class_means(views)
        _, most_shots = task.buckets[0]
        if most_shots == 1 or not self.epochs:
            return start

        def loss(nodes: Nodes, batch: Array, targets: Array, shares: Array) -> Array:
            logits = self.scale * _similarity(views[batch], nodes)
            own = (logits * jax.nn.one_hot(targets, task.way)).sum(1)
            return shares @ (jax.nn.logsumexp(logits, 1, where=present) - own)

        order = shuffles(task.key, task.labels >= 0, self.epochs)
        trained = damped_sgd(jax.grad(loss), start, task.labels, order, _BATCH, self.learning_rate)
        return jnp.where(task.shots.max() > 1, trained, start)

    def score(self, state: Nodes, query: Rows) -> Scores:
        way, count, _ = state.shape
        blocks = min(-(-len(query) * way * (2 * count) ** 2 // _FLOATS), len(query))
        views = jnp.pad(query.views, ((0, -len(query) % blocks), (0, 0), (0, 0)))
        scores = jax.lax.map(lambda x: _similarity(x, state), views.reshape(blocks, -1, *views.shape[1:]))
        return self.scale * scores.reshape(-1, way)[: len(query)]


def _similarity(images: Float[Array, "image view dim"], classes: Nodes) -> Float[Array, "image way"]:
    """Returns the mean cosine between the nodes of each image and each class, under the optimal flow.

    A node's weight grows with its dot product with the mean node of the other side.
    """
    image_weights = jnp.einsum("ivd,cd->icv", images, classes.mean(1))
    class_weights = jnp.einsum("id,cwd->icw", images.mean(1), classes)
    positive = (jax.nn.relu(w) + 1e-3 for w in (image_weights, class_weights))
    supply, demand = (w / w.sum(-1, keepdims=True) for w in positive)
    centred = (normalize(x - x.mean(-1, keepdims=True)) for x in (images, classes))
    cosines = jnp.einsum("ivd,cwd->icvw", *centred)
    return (cosines * best_flow(cosines, supply, demand)).sum((2, 3))
