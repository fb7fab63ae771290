"""Few-shot image classification in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from fsljax.core.registry import register

if TYPE_CHECKING:
    from fsljax.classifier import Classifier
    from fsljax.classifier.embedding import embed
    from fsljax.data.layout import Layout
    from fsljax.features.views import Views
    from fsljax.learners import Learner, Needs, Transform
    from fsljax.runs import load_backbone

__all__ = [
    "Classifier",
    "Layout",
    "Learner",
    "Needs",
    "Transform",
    "Views",
    "embed",
    "load_backbone",
    "register",
]
__version__ = "0.3.0"

_LAZY_MODULES = {
    "Classifier": "fsljax.classifier",
    "Layout": "fsljax.data.layout",
    "Learner": "fsljax.learners",
    "Needs": "fsljax.learners",
    "Transform": "fsljax.learners",
    "Views": "fsljax.features.views",
    "embed": "fsljax.classifier.embedding",
    "load_backbone": "fsljax.runs",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, because these names import JAX, which takes seconds."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'fsljax' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
