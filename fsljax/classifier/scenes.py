"""Groups the photos of a class that are unusually alike, such as those taken in one place on one day.

Such photos are not copies, but each makes the others look more familiar than a new photo will. A rejection
threshold that is set on them would refuse too many genuine photos, so it holds out whole scenes.
"""

import math

import numpy as np
import scipy
from jaxtyping import Float, Int

from fsljax.classifier.cross_validation import LabelledRows

# Photos form a scene if their mean cosine distance is below this share of the median in their class. A higher
# value refuses fewer genuine photos, but also fewer of other classes.
_CLOSENESS = 0.6
_AT_ONCE = 1024  # Clustering has quadratic cost, so a class with more pictures is clustered in parts.


def scenes(support: LabelledRows) -> Int[np.ndarray, " photo"]:
    """Returns a number for each photo, which the photos of one scene share. Copies are in one scene."""
    scene = np.arange(len(support))
    pictures = np.flatnonzero(support.is_original)
    for of_class in np.split(pictures, support.distinct.cumsum()[:-1]):
        if len(of_class) > 2:  # Two pictures have only one distance, which is the median.
            for part in np.array_split(of_class, math.ceil(len(of_class) / _AT_ONCE)):
                scene[part] = part[_clusters(support.units[part])]
    return scene[support.originals]


def _clusters(units: Float[np.ndarray, "picture dim"]) -> Int[np.ndarray, " picture"]:
    """Clusters unit vectors by average linkage, into at least two clusters that are numbered from 0."""
    distances = np.maximum(1 - units @ units.T, 0)[np.triu_indices(len(units), 1)]
    tree = scipy.cluster.hierarchy.linkage(distances, "average")
    clusters = scipy.cluster.hierarchy.fcluster(tree, _CLOSENESS * np.median(distances), "distance") - 1
    return clusters if clusters.any() else np.arange(len(units))
