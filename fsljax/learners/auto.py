"""The transform that validation classes choose."""

from collections.abc import Sequence

import numpy as np

from fsljax.core.registry import register
from fsljax.learners.contract import Needs, Transform
from fsljax.learners.tcpr import SupportTcpr, Tcpr
from fsljax.learners.transforms import Power, SimpleShot, Standardized, UnitLength

_SHARES = (0.003, 0.01, 0.03, 0.1, 0.26, 0.5, 1.0)  # Of the bank, as k. The paper's is 0.26.


@register("auto")
class Auto(Transform):
    """Chooses the transform and k, and SOC's α and β, on validation classes."""

    needs = Needs(validation=True, solver=False)

    def candidates(self, shot: int) -> Sequence[Transform]:
        """All are inductive. Ties go to the earlier one, and so to no transform."""
        plain = [UnitLength(), Power(), Standardized(), SupportTcpr()]
        if self.given.bank is None:
            return plain
        ks = np.unique(np.ceil(np.multiply(_SHARES, len(self.given.bank))).astype(int))
        return [*plain, SimpleShot(), *(Tcpr(k) for k in ks.tolist())]
