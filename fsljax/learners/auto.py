"""`auto`, which stands for whichever transform is most accurate on the validation classes."""

from collections.abc import Sequence

import numpy as np

from fsljax.core.registry import register
from fsljax.learners.contract import Needs, Transform
from fsljax.learners.tcpr import SupportTcpr, Tcpr
from fsljax.learners.transforms import Power, SimpleShot, Standardized, UnitLength

# The values of TCPR's k that are tried, as shares of the bank's size. The paper's k is a share of 0.26.
_SHARES = (0.003, 0.01, 0.03, 0.1, 0.26, 0.5, 1.0)


@register("auto")
class Auto(Transform):
    """Chooses the transform and k, and SOC's α and β, on validation classes."""

    needs = Needs(validation=True, solver=False)

    def candidates(self, shot: int) -> Sequence[Transform]:
        """Returns inductive transforms only. `l2` comes first, because a tie goes to the earlier one."""
        plain = [UnitLength(), Power(), Standardized(), SupportTcpr()]
        if self.given.bank is None:
            return plain
        ks = np.unique(np.ceil(np.multiply(_SHARES, len(self.given.bank))).astype(int))
        return [*plain, SimpleShot(), *(Tcpr(k) for k in ks.tolist())]
