"""Task Centroid Projection Removing, or TCPR (Xu et al. 2022), with four estimates of the centroid."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Natural, Weight
from fsljax.learners.contract import Needs, Resources, Transform
from fsljax.learners.task import Rows, Task
from fsljax.methods.tcpr import mean_centroid, remove_projection, task_centroid
from fsljax.methods.transforms import power_transform

Centroid = Float[Array, " dim"]
_REFERENCE = {"reference": True}


def default_k(bank_size: int) -> int:
    """Returns the paper's k of 10,000, or the same share of a bank smaller than miniImageNet's 38,400."""
    return max(min(10_000, round(bank_size * 10_000 / 38_400)), 1)


class ProjectionRemoval(Transform):
    """Removes from every feature its projection on the centroid that a subclass's `fit` returns (Eq. 6)."""

    implies: ClassVar = {"classifier": "head"}
    reference = False  # Follows the authors' code. A subclass makes this a setting by annotating it.

    def apply(self, state: Centroid, rows: Rows) -> Rows:
        if self.reference:
            return rows.mapped(lambda x: remove_projection(power_transform(x), state, renormalize=False))
        return rows.mapped(lambda x: remove_projection(x, state))

    def seen(self, features: Float[Array, "n dim"]) -> Float[Array, "m dim"]:
        """Returns the features that the centroid is estimated from.

        The authors' code applies a power transform first, and averages the features before it normalises
        them. With `reference`, the result is therefore one summed row.
        """
        return power_transform(features).sum(0, keepdims=True) if self.reference else features


@register("tcpr")
class Tcpr(ProjectionRemoval):
    """TCPR projects out the task's centroid, estimated from the k nearest base features."""

    k: Natural = 0  # 0 means `default_k` of the bank's size.
    p: Weight = 0.5  # Each neighbour is weighted by its cosine to this power.
    reference: bool = False
    needs = Needs(bank=True)
    authors = _REFERENCE
    traced = ("k",)

    def bind(self, given: Resources) -> Self:
        return super().bind(given).replace(k=min(self.k, len(given.bank)) or default_k(len(given.bank)))

    def fit(self, task: Task) -> Centroid:
        return task_centroid(self.seen(task.support.features), self.given.bank, k=self.k, p=self.p)


@register("tcpr-adaptive")
class AdaptiveTcpr(ProjectionRemoval):
    """Applies TCPR with a k that is chosen for each task.

    The chosen k is the power of four whose centroid is nearest the support's mean.
    """

    p: Weight = 0.5
    needs = Needs(bank=True)

    def fit(self, task: Task) -> Centroid:
        support, bank = task.support.features, self.given.bank
        ks = jnp.array([4**n for n in range(1, len(bank).bit_length() // 2 + 2)])
        centroids = jax.lax.map(lambda k: task_centroid(support, bank, k=k, p=self.p), ks)
        return centroids[(centroids @ mean_centroid(support)).argmax()]


@register("tcpr-support")
class SupportTcpr(ProjectionRemoval):
    """Applies TCPR with the support's mean as the centroid, and so needs no base set."""

    reference: bool = False
    needs = Needs(solver=False)
    authors = _REFERENCE

    def fit(self, task: Task) -> Centroid:
        return mean_centroid(self.seen(task.support.features))


@register("tcpr-transductive")
class TransductiveTcpr(SupportTcpr):
    """Applies TCPR with the mean of the support and the queries as the centroid."""

    needs = Needs(queries=True, solver=False)

    def fit(self, task: Task) -> Centroid:
        return mean_centroid(self.seen(jnp.concatenate([task.support.features, task.query.features])))
