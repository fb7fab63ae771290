"""Computes confidence intervals over episodes or seeds."""

import numpy as np
import scipy
from jaxtyping import Float


def mean_and_interval(values: Float[np.ndarray, " episode"]) -> tuple[float, float]:
    """Returns the mean, and the half-width of its 95% confidence interval under Student's t.

    For a paired comparison, pass the differences between two methods on the same episodes.
    """
    count = len(values)
    half = scipy.special.stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(count)
    return float(np.mean(values)), float(half)
