"""Distribution Calibration (Yang et al. 2021), which borrows the covariance of similar base classes.

Each support feature defines a Gaussian, from itself and from the statistics of its nearest base classes.
Logistic regression is fitted to the support and to samples from those Gaussians.
"""

from typing import Annotated, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from fsljax.core.registry import register
from fsljax.core.settings import Between, Positive, Weight
from fsljax.learners.contract import Learner, Needs, Resources, Scores
from fsljax.learners.task import UNDECLARED, Rows, Task
from fsljax.methods.logistic import Affine
from fsljax.methods.logistic_many import fit_logistic_on_many
from fsljax.methods.prototypes import squared_distances
from fsljax.methods.transforms import power_transform

# Samples are drawn in chunks of a static size, because the number that a row needs depends on its class's
# size, which is traced.
_CHUNK = 50


class Gaussians(NamedTuple):
    """The mean and covariance of each base class. A covariance is `factor.T @ factor`."""

    means: Float[Array, "base dim"]
    factors: Float[Array, "base rank dim"]

    @classmethod
    def of(cls, bank: Float[np.ndarray, "image dim"], labels: Int[np.ndarray, " image"]) -> Self:
        """Estimates a Gaussian for each class of the bank."""
        counts, dim = np.unique(labels, return_counts=True)[1], bank.shape[1]
        means = np.zeros((len(counts), dim), np.float32)
        factors = np.zeros((len(counts), min(counts.max(), dim), dim), np.float32)
        for c, rows in enumerate(np.split(np.argsort(labels, kind="stable"), counts.cumsum()[:-1])):
            means[c] = bank[rows].mean(0)
            centred = (bank[rows] - means[c]) / max(len(rows) - 1, 1) ** 0.5
            factors[c, : len(rows)] = centred if len(rows) <= dim else np.linalg.qr(centred, "r")
        return cls(means, factors)  # type: ignore[arg-type]


@register("calibration")
class Calibration(Learner):
    """Distribution Calibration fits logistic regression to samples spread like similar base classes."""

    samples: Annotated[int, Between(0, 10_000)] = 750  # The number drawn for each class.
    neighbours: Annotated[int, Between(1, 100)] = 2  # The number of base classes for each support row.
    alpha: Weight = 0.21  # Added to every entry of the covariance.
    exponent: Positive = 0.5  # The exponent of the power transform.
    c: Positive = 1.0  # The inverse strength of the L2 penalty.
    base: ClassVar[Gaussians] = UNDECLARED
    needs = Needs(bank=True)
    implies: ClassVar = {"transform": "raw"}
    traced = ("base",)

    def bind(self, given: Resources) -> Self:
        return self.replace(base=Gaussians.of(np.asarray(given.bank), np.asarray(given.bank_labels)))

    def fit(self, task: Task) -> Affine:
        # Under `vmap` the tasks run in turn. One task's samples take megabytes, and keep a device busy.
        return sequential_vmap(type(self)._fit)(self, task)

    def score(self, state: Affine, query: Rows) -> Scores:
        return state(power_transform(query.features, self.exponent))

    def augmented(self, task: Task) -> tuple[Float[Array, "n dim"], Int[Array, " n"]]:
        """Returns the power-transformed support followed by the samples, and the labels of both.

        Rows of padding are zero, and are labelled -1.
        """
        x, real = power_transform(task.support.features, self.exponent), task.support.real
        count = min(self.neighbours, len(self.base.means))
        nearest = jax.lax.top_k(-squared_distances(x, self.base.means), count)[1]
        means = (self.base.means[nearest].sum(1) + x) / (count + 1)
        per_row = real * (self.samples // jnp.maximum(task.shots, 1))[task.labels]
        ends = per_row.cumsum()  # Where each row's samples end in the output.
        ranks = real.cumsum()  # Keys come from a row's rank among the real rows, so padding changes no draw.

        def draw_row(row: Array, drawn: Array) -> Array:
            factor = self.base.factors[nearest[row]].reshape(-1, x.shape[1]) / count**0.5
            key = jax.random.fold_in(task.key, ranks[row])

            def draw_chunk(chunk: Array, drawn: Array) -> Array:
                z = jax.random.normal(jax.random.fold_in(key, chunk), (_CHUNK, 1 + len(factor)), x.dtype)
                fresh = means[row] + self.alpha**0.5 * z[:, :1] + z[:, 1:] @ factor
                # The last chunk may hold too many samples. The next row overwrites the excess.
                return jax.lax.dynamic_update_slice_in_dim(
                    drawn, fresh, ends[row] - per_row[row] + chunk * _CHUNK, 0
                )

            return jax.lax.fori_loop(0, -(-per_row[row] // _CHUNK), draw_chunk, drawn)

        slots = task.way * self.samples + _CHUNK
        drawn = jax.lax.fori_loop(0, len(x), draw_row, jnp.zeros((slots, x.shape[1]), x.dtype))
        labels = jnp.append(task.labels, -1)[jnp.searchsorted(ends, jnp.arange(slots), side="right")]
        return jnp.concatenate([x, drawn * (labels >= 0)[:, None]]), jnp.concatenate([task.labels, labels])

    def _fit(self, task: Task) -> Affine:
        return fit_logistic_on_many(*self.augmented(task), task.way, self.c)
