"""Pure kernels on arrays. Each handles one episode or one class, and works under `jit` and `vmap`."""

from fsljax.methods.cos import foreground_scores, fusion_probabilities
from fsljax.methods.cosine_head import cosine_head_scores
from fsljax.methods.logistic import logistic_scores
from fsljax.methods.prototypes import euclidean_scores, prototype_scores
from fsljax.methods.soc import soc_scores
from fsljax.methods.soc_search import shared_features
from fsljax.methods.tcpr import mean_centroid, remove_projection, task_centroid
from fsljax.methods.transforms import power_transform, simpleshot, z_normalize

__all__ = [
    "cosine_head_scores",
    "euclidean_scores",
    "foreground_scores",
    "fusion_probabilities",
    "logistic_scores",
    "mean_centroid",
    "power_transform",
    "prototype_scores",
    "remove_projection",
    "shared_features",
    "simpleshot",
    "soc_scores",
    "task_centroid",
    "z_normalize",
]
