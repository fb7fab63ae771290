"""TCPR (Xu et al. 2022), with each way to estimate the task's centroid."""

from typing import Self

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
_HEAD, _REFERENCE = {"classifier": "head"}, {"reference": True}


def default_k(bank_size: int) -> int:
    """The paper's 10,000 of miniImageNet's 38,400, and the same share of a smaller bank."""
    return max(min(10_000, round(bank_size * 10_000 / 38_400)), 1)


@register("tcpr")
class Tcpr(Transform):
    """TCPR, with the centroid of the k nearest base features."""

    k: Natural = 0  # With 0, `default_k`.
    p: Weight = 0.5
    reference: bool = False
    needs, implies, authors, traced = Needs(bank=True), _HEAD, _REFERENCE, ("k",)

    def bind(self, given: Given) -> Self:
        return super().bind(given).replace(k=min(self.k, len(given.bank)) or default_k(len(given.bank)))

    def fit(self, task: Task) -> Centroid:
        support = _seen(task.support.features, self.reference)
        return task_centroid(support, self.given.bank, k=self.k, p=self.p)

    def apply(self, state: Centroid, rows: Rows) -> Rows:
        return _removed(state, rows, self.reference)


@register("tcpr-adaptive")
class AdaptiveTcpr(Transform):
    """TCPR, with k chosen for each task: the power of four whose centroid is nearest the support's mean."""

    p: Weight = 0.5
    needs, implies = Needs(bank=True), _HEAD

    def fit(self, task: Task) -> Centroid:
        support, bank = task.support.features, self.given.bank
        ks = jnp.array([4**n for n in range(1, len(bank).bit_length() // 2 + 2)])
        centroids = jax.lax.map(lambda k: task_centroid(support, bank, k=k, p=self.p), ks)
        return centroids[(centroids @ mean_centroid(support)).argmax()]

    def apply(self, state: Centroid, rows: Rows) -> Rows:
        return _removed(state, rows, reference=False)


@register("tcpr-support")
class SupportTcpr(Transform):
    """TCPR, with the support's mean as the centroid. Needs no base set."""

    reference: bool = False
    needs, implies, authors = Needs(solver=False), _HEAD, _REFERENCE

    def fit(self, task: Task) -> Centroid:
        return mean_centroid(_seen(task.support.features, self.reference))

    def apply(self, state: Centroid, rows: Rows) -> Rows:
        return _removed(state, rows, self.reference)


@register("tcpr-transductive")
class TransductiveTcpr(SupportTcpr):
    """TCPR, with the mean of support and queries as the centroid."""

    needs = Needs(queries=True, solver=False)

    def fit(self, task: Task) -> Centroid:
        features = jnp.concatenate([task.support.features, task.query.features])
        return mean_centroid(_seen(features, self.reference))


def _seen(features: Float[Array, "n dim"], reference: bool) -> Float[Array, "m dim"]:
    """The authors' code takes a power first, and averages before it normalises."""
    return power_transform(features).sum(0, keepdims=True) if reference else features


def _removed(centroid: Centroid, rows: Rows, reference: bool) -> Rows:
    if reference:
        return rows.mapped(lambda x: remove_projection(power_transform(x), centroid, renormalize=False))
    return rows.mapped(lambda x: remove_projection(x, centroid))
