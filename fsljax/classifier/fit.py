"""Fits and calibrates a learner on one support, and turns its scores into predictions."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from fsljax.classifier import calibration
from fsljax.classifier.findings import Prediction
from fsljax.classifier.photos import Photos
from fsljax.learners import Learner, Rows
from fsljax.learners.driver import Answers, Fitted
from fsljax.methods.sphere import unit


@dataclasses.dataclass(eq=False)
class Fit:
    """A learner and its support photos, with everything that is computed from them.

    Each property is computed once, when it is first needed. Changing the support creates a new `Fit`, so
    threads can share one.
    """

    learner: Learner
    photos: Photos

    @functools.cached_property
    def fitted(self) -> Fitted:
        return Fitted(self.learner, self.photos.rows, self.photos.labels)

    @functools.cached_property
    def _for_validation(self) -> Fitted:
        """The learner to cross-validate: its cheaper stand-in if it has one, and otherwise `fitted`."""
        cheaper = self.learner.stand_in()
        return Fitted(cheaper, self.photos.rows, self.photos.labels) if cheaper else self.fitted

    @functools.cached_property
    def held_out(self) -> calibration.HeldOut:
        return calibration.cross_validate(self._for_validation, self.photos)

    @functools.cached_property
    def scale(self) -> float:
        """The inverse temperature of the softmax."""
        # A large support is sampled, because scoring every photo against every class has quadratic cost.
        if len(self.photos) > calibration.SAMPLE:
            held = calibration.cross_validate(self._for_validation, self.photos, sampled=True)
        else:
            held = self.held_out
        return calibration.softmax_scale(self._for_validation, self.photos, held)

    @functools.cached_property
    def familiarities(self) -> np.ndarray:
        return calibration.familiarities(self.photos, self.held_out)

    def probabilities(self, scores: Float[np.ndarray, "*query way"]) -> Float[np.ndarray, "*query way"]:
        """Returns the calibrated softmax of the learner's scores."""
        # Importing SciPy's softmax would take longer than answering a photo.
        odds = np.exp(self.scale * (scores.astype(np.float64) - scores.max(-1, keepdims=True)))
        return odds / odds.sum(-1, keepdims=True)

    def familiarity(self, query: Rows, found: Answers) -> np.ndarray:
        """Returns each query's in-distribution score, which is low if it is far from every class.

        This is the learner's own measure, or else the cosine with the nearest class mean.
        """
        if found.familiarity is not None:
            return found.familiarity
        return (unit(np.asarray(query.features)) @ unit(self.photos.class_sums).T).max(1)

    def least_familiarity(self, threshold: str) -> float:
        """Returns the familiarity below which an `auto` threshold rejects a query."""
        rate, way = calibration.refusals(threshold), len(self.photos.classes)
        return calibration.least_familiarity(self.familiarities, rate, way)

    def answers(
        self, names: Sequence[str], query: Rows, threshold: float | str | None
    ) -> Iterator[Prediction]:
        """Yields a prediction for each embedded query. A query that `threshold` rejects is "unknown"."""
        photos = self.photos
        found = self.fitted(query)
        scores = self.probabilities(found.scores)
        pooled = unit(np.asarray(query.features))
        means = unit(photos.class_sums)
        nearest = (pooled @ photos.units.T).argmax(1)
        if isinstance(threshold, str):
            accepted = self.familiarity(query, found) >= self.least_familiarity(threshold)
        else:
            accepted = scores.max(1) >= (threshold or 0)
        for row, name in enumerate(names):
            order = np.argsort(-scores[row], kind="stable")[:5]
            ranking = tuple((photos.classes[label], float(scores[row, label])) for label in order)
            views = unit(np.asarray(query.views[row]))
            # Unless the learner names the view that decided, show the one nearest the best class's mean.
            view = (views @ means[order[0]]).argmax() if found.views is None else found.views[row, order[0]]
            # The corners are sorted because a mirrored view has x0 > x1.
            box = np.sort(query.boxes[row, view].reshape(2, 2), axis=0).ravel()
            label, score = ranking[0]
            yield Prediction(
                path=name,
                label=label if accepted[row] else None,
                score=score,
                status="ok" if accepted[row] else "unknown",
                ranking=ranking,
                nearest=photos.names[nearest[row]],
                crop=None if np.isnan(box).any() else tuple(box.tolist()),
            )
