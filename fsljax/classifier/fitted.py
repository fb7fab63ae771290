"""Joins the support photos with the learner that is fitted to them, and turns scores into predictions."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from fsljax.classifier import thresholds
from fsljax.classifier.by_name import ClassesWithoutPhotos, Probabilities, zero_shot
from fsljax.classifier.calibration import CalibratedLearner, HeldOut, calibrate
from fsljax.classifier.cross_validation import LabelledRows
from fsljax.classifier.findings import Prediction
from fsljax.classifier.photos import Photos
from fsljax.classifier.pile import Pile
from fsljax.classifier.thresholds import Threshold
from fsljax.core.errors import UserError
from fsljax.learners import Learner, Needs, Rows
from fsljax.learners.driver import FittedLearner
from fsljax.methods.sphere import unit

_RANKED = 5  # A prediction lists this many of the best classes.
_BLOCK = 256  # The number of queries that are compared with all support photos at once.


@dataclasses.dataclass(frozen=True, eq=False)
class FittedClassifier:
    """The support photos, and a learner that has been fitted to them and calibrated.

    It never changes. A `Classifier` replaces it as a whole, so a thread that is using one needs no lock.
    """

    photos: Photos
    calibrated: CalibratedLearner  # It knows the classes that have photos. If none has, it is zero-shot.
    by_name: tuple[str, ...] = ()  # The classes that have a name but no photo.
    beside_photos: ClassesWithoutPhotos | None = None  # Scores those classes, if others do have photos.
    pile: Pile | None = None  # The unlabelled photos that the learner has learnt from too.

    @classmethod
    def fit(cls, learner: Learner, photos: Photos, threshold: Threshold, pile: Pile | None = None) -> Self:
        """Fits and calibrates the learner, and sets an automatic `threshold` if there are enough photos."""
        learner = pile.wrap(learner, photos) if pile else learner
        calibrated = calibrate(learner, photos.rows, photos.labels, photos.groups())
        if isinstance(threshold, str) and calibrated.can_reject(thresholds.false_reject_rate(threshold)):
            calibrated.rejection_threshold(thresholds.false_reject_rate(threshold))
        return cls(photos, calibrated, pile=pile)

    @classmethod
    def restore(
        cls,
        learner: Learner,
        photos: Photos,
        *,
        state: Mapping[str, np.ndarray],
        inverse_temperature: float,
        sample: HeldOut | None,
        rejection_thresholds: dict[float, float],
        pile: Pile | None = None,
    ) -> Self:
        """Returns what `fit` would, from the results that a file has stored."""
        learner = pile.wrap(learner, photos) if pile else learner
        calibrated = CalibratedLearner(
            support=LabelledRows(photos.rows, photos.labels, photos.groups),
            fitted=FittedLearner.restore(learner, photos.rows, photos.labels, state),
            inverse_temperature=inverse_temperature,
            sample=sample,
            rejection_thresholds=rejection_thresholds,
        )
        return cls(photos, calibrated, pile=pile)

    @classmethod
    def from_names(cls, classes: Sequence[str], texts: Float[np.ndarray, "way dim"]) -> Self:
        """Returns a classifier that has no photos, given the text feature of each class."""
        return cls(Photos.none(), zero_shot(texts), by_name=tuple(classes))

    def with_named(self, classes: Sequence[str], texts: Float[np.ndarray, "all dim"]) -> Self:
        """Adds classes that have no photo. `texts` has a feature for each of the resulting `classes`."""
        scorer = ClassesWithoutPhotos.fit(texts, self.calibrated.support)
        return dataclasses.replace(self, by_name=tuple(classes), beside_photos=scorer)

    @property
    def classes(self) -> list[str]:
        """The classes that have photos, and then those that have only a name."""
        return [*self.photos.classes, *self.by_name]

    @property
    def needs(self) -> Needs:
        return self.calibrated.fitted.learner.needs

    def check_threshold(self, threshold: Threshold) -> None:
        """Raises UserError if the support has too few photos or classes to predict with this threshold."""
        if isinstance(threshold, str) and self.by_name:
            raise UserError(
                f"--threshold auto needs photos of every class, and {self.by_name[0]} has none. Add some, or "
                "give a score from 0 to 1 as the threshold."
            )
        if isinstance(threshold, str):
            self.calibrated.rejection_threshold(thresholds.false_reject_rate(threshold))
        elif len(self.classes) < 2:
            raise UserError(
                f"{self.classes[0]} is the only class. Add another. Or, to tell it from everything "
                f"else, give {thresholds.photos_needed(thresholds.DEFAULT_RATE)} photos of it or more (there "
                f"are {len(self.photos)}) and --threshold auto."
            )

    def probabilities(self, query: Rows) -> Float[np.ndarray, "query way"]:
        """Returns the probability of each class for each embedded query."""
        return self._of_all_classes(
            self.calibrated.probabilities(self.calibrated.fitted(query).scores), query
        )

    def traced_probabilities(self, query: Rows) -> Float[Array, "query way"]:
        """Returns the same as `probabilities`, but can be traced by JAX."""
        scores = self.calibrated.fitted.traced_scores(query)
        return self._of_all_classes(jax.nn.softmax(self.calibrated.inverse_temperature * scores), query)

    def predictions(self, names: Sequence[str], query: Rows, threshold: Threshold) -> Iterator[Prediction]:
        """Yields a prediction for each embedded query. A query that `threshold` rejects is "unknown"."""
        calibrated, classes = self.calibrated, self.classes
        answers = calibrated.fitted(query)
        probabilities = self._of_all_classes(calibrated.probabilities(answers.scores), query)
        nearest = self._nearest_photos(query)
        familiarity = None
        if isinstance(threshold, str):
            least = calibrated.rejection_threshold(thresholds.false_reject_rate(threshold))
            familiarity = calibrated.familiarity(query, answers)
            accepted = familiarity >= least
        else:
            accepted = probabilities.max(1) >= (threshold or 0)
        for row, name in enumerate(names):
            best = _best_classes(probabilities[row])
            ranking = tuple((classes[label], float(probabilities[row, label])) for label in best)
            if best[0] >= len(self.photos.classes):  # A class without photos has no view that suits it best.
                view = 0
            elif answers.views is not None:
                view = answers.views[row, best[0]]
            else:  # The learner names no view that decided, so show the one nearest the best class's mean.
                view = (
                    unit(np.asarray(query.views[row])) @ calibrated.support.class_directions[best[0]]
                ).argmax()
            # The corners are sorted because a mirrored view has x0 > x1.
            box = np.sort(query.boxes[row, view].reshape(2, 2), axis=0).ravel()
            label, score = ranking[0]
            yield Prediction(
                path=name,
                label=label if accepted[row] else None,
                score=score,
                status="ok" if accepted[row] else "unknown",
                ranking=ranking,
                nearest=self.photos.names[nearest[row]] if self.photos else None,
                crop=None if np.isnan(box).any() else tuple(box.tolist()),
                familiarity=None if familiarity is None else float(familiarity[row]),
            )

    def _of_all_classes(self, probabilities: Probabilities, query: Rows) -> Probabilities:
        return self.beside_photos.added_to(probabilities, query) if self.beside_photos else probabilities

    def _nearest_photos(self, query: Rows) -> Int[np.ndarray, " query"]:
        """Returns the index of the support photo that has the largest cosine with each query."""
        blocks = np.split(unit(np.asarray(query.features)), range(_BLOCK, len(query), _BLOCK))
        return np.concatenate([(block @ self.calibrated.support.units.T).argmax(1) for block in blocks])


def _best_classes(probabilities: Float[np.ndarray, " way"]) -> Int[np.ndarray, " rank"]:
    """Returns the most probable classes, best first, without sorting all. The earlier class wins a tie."""
    count = min(_RANKED, len(probabilities))
    candidates = np.flatnonzero(probabilities >= np.partition(probabilities, -count)[-count])
    return candidates[np.argsort(-probabilities[candidates], kind="stable")[:count]]
