"""TCPR (Xu et al. 2022), with each way to estimate the task's centroid."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Natural, Weight
from fsljax.learners.contract import Given, Needs, Transform
from fsljax.learners.task import Rows, Task
from fsljax.methods.tcpr import mean_centroid, remove_projection, task_centroid
from fsljax.methods.transforms import power_transform

Centroid = Float[Array, " dim"]
_REFERENCE = {"reference": True}


def default_k(bank_size: int) -> int:
    """The paper's 10,000 of miniImageNet's 38,400, and the same share of a smaller bank."""
    return max(min(10_000, round(bank_size * 10_000 / 38_400)), 1)


class ProjectionRemoval(Transform):
    """Takes the centroid that `fit` finds out of every feature (Eq. 6)."""

    implies: ClassVar = {"classifier": "head"}
    reference = False  # A subclass that declares it makes it a setting.

    def apply(self, state: Centroid, rows: Rows) -> Rows:
        if self.reference:
            return rows.mapped(lambda x: remove_projection(power_transform(x), state, renormalize=False))
        return rows.mapped(lambda x: remove_projection(x, state))

    def seen(self, features: Float[Array, "n dim"]) -> Float[Array, "m dim"]:
        """The authors' code takes a power first, and averages before it normalises."""
        return power_transform(features).sum(0, keepdims=True) if self.reference else features


@register("tcpr")
class Tcpr(ProjectionRemoval):
    """TCPR, with the centroid of the k nearest base features."""

    k: Natural = 0  # With 0, `default_k`.
    p: Weight = 0.5
    reference: bool = False
    needs, authors, traced = Needs(bank=True), _REFERENCE, ("k",)

    def bind(self, given: Given) -> Self:
        return super().bind(given).replace(k=min(self.k, len(given.bank)) or default_k(len(given.bank)))

    def fit(self, task: Task) -> Centroid:
        return task_centroid(self.seen(task.support.features), self.given.bank, k=self.k, p=self.p)


@register("tcpr-adaptive")
class AdaptiveTcpr(ProjectionRemoval):
    """TCPR, with k chosen for each task: the power of four whose centroid is nearest the support's mean."""

    p: Weight = 0.5
    needs = Needs(bank=True)

    def fit(self, task: Task) -> Centroid:
        support, bank = task.support.features, self.given.bank
        ks = jnp.array([4**n for n in range(1, len(bank).bit_length() // 2 + 2)])
        centroids = jax.lax.map(lambda k: task_centroid(support, bank, k=k, p=self.p), ks)
        return centroids[(centroids @ mean_centroid(support)).argmax()]


@register("tcpr-support")
class SupportTcpr(ProjectionRemoval):
    """TCPR, with the support's mean as the centroid. Needs no base set."""

    reference: bool = False
    needs, authors = Needs(solver=False), _REFERENCE

    def fit(self, task: Task) -> Centroid:
        return mean_centroid(self.seen(task.support.features))


@register("tcpr-transductive")
class TransductiveTcpr(SupportTcpr):
    """TCPR, with the mean of support and queries as the centroid."""

    needs = Needs(queries=True, solver=False)

    def fit(self, task: Task) -> Centroid:
        return mean_centroid(self.seen(jnp.concatenate([task.support.features, task.query.features])))
