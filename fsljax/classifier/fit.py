"""All that follows from one method and one set of photos. It never changes, so threads can share it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from fsljax.classifier import calibration
from fsljax.classifier.photos import Photos
from fsljax.learners import Learner, Rows
from fsljax.learners.driver import Answers, Fitted
from fsljax.methods.sphere import unit
from fsljax.report.findings import Prediction


@dataclasses.dataclass(eq=False)
class Fit:
    """Each part is computed once, when it is first needed."""

    learner: Learner
    photos: Photos

    @functools.cached_property
    def fitted(self) -> Fitted:
        return Fitted(self.learner, self.photos.rows, self.photos.labels)

    @functools.cached_property
    def _checked(self) -> Fitted:
        cheaper = self.learner.stand_in()
        return Fitted(cheaper, self.photos.rows, self.photos.labels) if cheaper else self.fitted

    @functools.cached_property
    def held_out(self) -> calibration.HeldOut:
        return calibration.cross_validate(self._checked, self.photos)

    @functools.cached_property
    def scale(self) -> float:
        # Every photo against every class would grow with the square of their number.
        many = len(self.photos) > calibration.SAMPLE
        held = calibration.cross_validate(self._checked, self.photos, sampled=True) if many else self.held_out
        return calibration.softmax_scale(self._checked, self.photos, held)

    @functools.cached_property
    def familiarities(self) -> np.ndarray:
        return calibration.familiarities(self.photos, self.held_out)

    def probabilities(self, scores: Float[np.ndarray, "*query way"]) -> Float[np.ndarray, "*query way"]:
        # Importing SciPy's softmax would take longer than answering a photo.
        odds = np.exp(self.scale * (scores.astype(np.float64) - scores.max(-1, keepdims=True)))
        return odds / odds.sum(-1, keepdims=True)

    def familiarity(self, query: Rows, found: Answers) -> np.ndarray:
        if found.familiarity is not None:
            return found.familiarity
        return (unit(np.asarray(query.features)) @ unit(self.photos.class_sums).T).max(1)

    def least_familiarity(self, threshold: str) -> float:
        rate, way = calibration.refusals(threshold), len(self.photos.classes)
        return calibration.least_familiarity(self.familiarities, rate, way)

    def answers(
        self, names: Sequence[str], query: Rows, threshold: float | str | None
    ) -> Iterator[Prediction]:
        photos, found = self.photos, self.fitted(query)
        scores, deciding = self.probabilities(found.scores), found.views
        pooled, means = unit(np.asarray(query.features)), unit(photos.class_sums)
        nearest = (pooled @ photos.units.T).argmax(1)
        if isinstance(threshold, str):
            known = self.familiarity(query, found) >= self.least_familiarity(threshold)
        else:
            known = scores.max(1) >= (threshold or 0)
        for row, name in enumerate(names):
            order = np.argsort(-scores[row], kind="stable")[:5]
            ranking = tuple((photos.classes[label], float(scores[row, label])) for label in order)
            views = unit(np.asarray(query.views[row]))
            view = (views @ means[order[0]]).argmax() if deciding is None else deciding[row, order[0]]
            box = np.sort(query.boxes[row, view].reshape(2, 2), axis=0).ravel()  # A mirrored one has x0 > x1.
            label, score = ranking[0]
            details = (
                ranking,
                photos.names[nearest[row]],
                None if np.isnan(box).any() else tuple(box.tolist()),
            )
            if known[row]:
                yield Prediction(name, label, score, "ok", *details)
            else:
                yield Prediction(name, None, score, "unknown", *details)
