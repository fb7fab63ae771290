"""Computes 95% confidence intervals for an accuracy, and for the difference between two, in percent."""

from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def accuracy_interval(right: int, photos: int) -> tuple[float, float]:
    """Returns the Wilson interval of the share of photos that were classified correctly."""
    centre = right + _Z**2 / 2
    half = _Z * (right * (photos - right) / photos + _Z**2 / 4) ** 0.5
    return 100 * (centre - half) / (photos + _Z**2), 100 * (centre + half) / (photos + _Z**2)


def difference_interval(gained: int, lost: int, photos: int) -> tuple[float, float]:
    """Returns the interval of the difference between two accuracies on the same photos.

    `gained` photos are right only for the second classifier, and `lost` only for the first. This is the Wald
    interval after adding half a photo to each of the four outcomes (Agresti and Min 2005), which gives it a
    width even if the two never disagree.
    """
    total, net = photos + 2, gained - lost
    half = _Z * (gained + lost + 1 - net**2 / total) ** 0.5
    return max(100 * (net - half) / total, -100), min(100 * (net + half) / total, 100)
