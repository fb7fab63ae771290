"""Few-shot methods that share one interface, which `contract.py` defines.

Importing a method's module registers its name.
"""

from fsljax.learners import (  # noqa: F401
    adapt,
    auto,
    bd_cspn,
    calibration,
    deepemd,
    feat,
    head,
    laplacianshot,
    linear,
    logistic,
    matching,
    meta_baseline,
    nearest,
    prototypes,
    pt_map,
    self_training,
    soc,
    soft_kmeans,
    tcpr,
    tim,
    transforms,
    tune,
)
from fsljax.learners.contract import Learner, Needs, Resources, Transform, TransformedLearner
from fsljax.learners.task import Rows, Task

__all__ = ["Learner", "Needs", "Resources", "Rows", "Task", "Transform", "TransformedLearner"]
