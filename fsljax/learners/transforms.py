"""The feature transforms that TCPR is compared with."""

from typing import Any, ClassVar

from jaxtyping import Array, Float

from fsljax.core.registry import register
from fsljax.core.settings import Positive
from fsljax.learners.contract import Needs, Transform
from fsljax.learners.task import Rows, Task
from fsljax.methods.sphere import normalize
from fsljax.methods.transforms import power_transform, simpleshot, z_normalize


@register("l2")
class UnitLength(Transform):
    """Scales each feature to unit length."""

    needs = Needs(solver=False)
    only_normalizes = True

    def apply(self, state: Any, rows: Rows) -> Rows:
        return rows.mapped(normalize)


@register("raw")
class Raw(Transform):
    """Leaves the features as the backbone gives them."""

    needs = Needs(solver=False)

    def apply(self, state: Any, rows: Rows) -> Rows:
        return rows


@register("power")
class Power(Transform):
    """Raises each component to a power, keeps its sign, and scales the feature to unit length."""

    exponent: Positive = 0.7
    needs = Needs(solver=False)

    def apply(self, state: Any, rows: Rows) -> Rows:
        return rows.mapped(lambda x: normalize(power_transform(x, self.exponent)))


@register("zn")
class Standardized(Transform):
    """Standardises each feature's components."""

    needs = Needs(solver=False)

    def apply(self, state: Any, rows: Rows) -> Rows:
        return rows.mapped(lambda x: normalize(z_normalize(x)))


@register("simpleshot")
class SimpleShot(Transform):
    """Subtracts the base set's mean."""

    needs = Needs(bank=True)
    implies: ClassVar = {"classifier": "euclidean"}

    def fit(self, task: Task) -> Float[Array, " dim"]:
        return self.given.bank.mean(0)

    def apply(self, state: Float[Array, " dim"], rows: Rows) -> Rows:
        return rows.mapped(lambda x: simpleshot(x, state))
