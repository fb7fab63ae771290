"""Classifies among classes that have a name but no photo, alone or beside classes that have photos."""

from typing import NamedTuple, Self, TypeVar

import numpy as np
import scipy
from jaxtyping import Array, Float

from fsljax.classifier.calibration import CalibratedLearner
from fsljax.classifier.cross_validation import LabelledRows
from fsljax.features.method import parse_method
from fsljax.learners import Rows
from fsljax.learners.driver import FittedLearner
from fsljax.methods.sphere import unit

Probabilities = TypeVar("Probabilities", np.ndarray, Array)

# A class without photos is handicapped until it trails by `_MARGIN` logits on this share of the support.
_SHARE = 0.9
_MARGIN = 1.0


def zero_shot(texts: Float[np.ndarray, "way dim"]) -> CalibratedLearner:
    """Returns the model's own zero-shot classifier, for which the texts' features are the prototypes."""
    rows, labels = Rows.of(texts[:, None]), np.arange(len(texts))
    return CalibratedLearner(
        support=LabelledRows(rows, labels, groups=labels),
        fitted=FittedLearner.fit(parse_method("proto").learner, rows, labels),
        inverse_temperature=float(np.linalg.norm(texts[0])),
        sample=None,
    )


class ClassesWithoutPhotos(NamedTuple):
    """Adds classes that are known by name alone to the probabilities of those that have photos.

    Each gets its zero-shot probability among all classes. The classes with photos share the rest, in the
    proportions that their learner gives them.
    """

    texts: Float[np.ndarray, "all dim"]  # Those of the classes with photos come first.
    handicaps: Float[np.ndarray, " all"]  # Taken off the logits. They are zero for a class with photos.

    @classmethod
    def fit(cls, texts: Float[np.ndarray, "all dim"], support: LabelledRows) -> Self:
        """Sets the handicaps from the support, all of whose photos belong to other classes.

        Without them, a vague name would take the photos of every class whose own name means nothing.
        """
        logits = unit(np.asarray(support.rows.features)) @ texts.T
        leads = logits[:, support.way :] - scipy.special.logsumexp(logits[:, : support.way], 1, keepdims=True)
        handicaps = np.maximum(np.quantile(leads, _SHARE, axis=0) + _MARGIN, 0)
        return cls(texts, np.pad(handicaps, (support.way, 0)).astype(np.float32))

    def added_to(self, probabilities: Probabilities, query: Rows) -> Probabilities:
        """Returns the probabilities of all classes. It works in NumPy, and can also be traced by JAX."""
        xp, x, way = probabilities.__array_namespace__(), query.features, probabilities.shape[1]
        logits = (x / ((x * x).sum(1, keepdims=True) + 1e-24) ** 0.5) @ self.texts.T - self.handicaps
        odds = xp.exp(logits - logits.max(1, keepdims=True))
        shares = odds / odds.sum(1, keepdims=True)
        return xp.concat([probabilities * shares[:, :way].sum(1, keepdims=True), shares[:, way:]], axis=1)
