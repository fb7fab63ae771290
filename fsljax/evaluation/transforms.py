"""Feature transforms. Each looks at a task, and returns the function that it applies to every feature."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from fsljax.core.parts import Part
from fsljax.core.settings import Natural, Positive, Weight
from fsljax.methods import tcpr, transforms
from fsljax.methods.sphere import HIGHEST, normalize

Transform = Callable[[Float[Array, "*batch dim"]], Float[Array, "*batch dim"]]


class Task(NamedTuple):
    """Raw features, one for each image. Rows of zeros are padding."""

    support: Float[Array, "n dim"]
    query: Float[Array, "query dim"]
    bank: Float[Array, "base dim"]  # Has no rows unless the transform needs it.


def default_k(bank_size: int) -> int:
    """The paper's 10,000 of miniImageNet's 38,400, and the same share of a smaller bank."""
    return max(min(10_000, round(bank_size * 10_000 / 38_400)), 1)


def l2(task: Task) -> Transform:
    """Unit length."""
    return normalize


def power(task: Task, *, exponent: Positive = 0.7) -> Transform:
    """The signed power of each component."""
    return lambda x: normalize(transforms.power_transform(x, exponent))


def simpleshot(task: Task) -> Transform:
    """Subtracts the base set's mean."""
    return lambda x: transforms.simpleshot(x, task.bank.mean(0))


def z_normalize(task: Task) -> Transform:
    """Standardises each feature's components."""
    return lambda x: normalize(transforms.z_normalize(x))


def tcpr_base(
    task: Task, *, k: Natural = 0, p: Weight = 0.5, reference: bool = False
) -> Transform:  # k=0 is resolved to `default_k`.
    """TCPR, with the centroid of the k nearest base features."""
    return _remove(tcpr.task_centroid(_seen(task.support, reference), task.bank, k=k, p=p), reference)


def tcpr_adaptive(task: Task, *, p: Weight = 0.5) -> Transform:
    """TCPR, with k chosen for each task: the power of four whose centroid is nearest the support's mean."""
    ks = jnp.array([4**n for n in range(1, len(task.bank).bit_length() // 2 + 2)])
    centroids = jax.lax.map(lambda k: tcpr.task_centroid(task.support, task.bank, k=k, p=p), ks)
    nearness = jnp.matmul(centroids, tcpr.mean_centroid(task.support), precision=HIGHEST)
    return _remove(centroids[nearness.argmax()], False)


def tcpr_support(task: Task, *, reference: bool = False) -> Transform:
    """TCPR, with the support's mean as the centroid. Needs no base set."""
    return _remove(tcpr.mean_centroid(_seen(task.support, reference)), reference)


def tcpr_transductive(task: Task, *, reference: bool = False) -> Transform:
    """TCPR, with the mean of support and queries as the centroid."""
    features = jnp.concatenate([task.support, task.query])
    return _remove(tcpr.mean_centroid(_seen(features, reference)), reference)


def auto(task: Task) -> Transform:
    """Chooses the transform and k, and SOC's α and β, on validation classes."""
    raise ValueError("`auto` has no meaning until `fsljax.evaluation.tuning.tune` has replaced it.")


def _seen(features: Float[Array, "n dim"], reference: bool) -> Float[Array, "m dim"]:
    """The authors' code takes a power first, and averages before it normalises."""
    return transforms.power_transform(features).sum(0, keepdims=True) if reference else features


def _remove(centroid: Float[Array, " dim"], reference: bool) -> Transform:
    if reference:
        return lambda x: tcpr.remove_projection(transforms.power_transform(x), centroid, renormalize=False)
    return lambda x: tcpr.remove_projection(x, centroid)


_HEAD, _REFERENCE = {"classifier": "head"}, {"reference": True}
TRANSFORMS = {
    "l2": Part(l2),
    "power": Part(power),
    "zn": Part(z_normalize),
    "simpleshot": Part(simpleshot, {"classifier": "euclidean"}, needs_bank=True),
    "tcpr": Part(tcpr_base, _HEAD, _REFERENCE, needs_bank=True),
    "tcpr-adaptive": Part(tcpr_adaptive, _HEAD, needs_bank=True),
    "tcpr-support": Part(tcpr_support, _HEAD, _REFERENCE),
    "tcpr-transductive": Part(tcpr_transductive, _HEAD, _REFERENCE, transductive=True),
    "auto": Part(auto),
}
