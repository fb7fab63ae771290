"""Fit, predict, change and keep a classifier."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

import numpy as np
from etils import epath
from flax import nnx
from scipy import special

from fsljax import runs, weights
from fsljax.classifier import calibration, checks, fitting, inputs
from fsljax.classifier.photos import Photos, Viewer, embed_photos, unit
from fsljax.classifier.review import Review, review
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.evaluation.method import Method
from fsljax.models import Backbone
from fsljax.report.predictions import write_report

logger = logging.getLogger(__name__)

_CHUNK = 256  # Queries in memory at once.
_CHUNK_BYTES = 64 * 2**20  # Larger ones are decoded again when they are embedded.


@dataclasses.dataclass(frozen=True)
class Prediction:
    path: str  # As given; "#3" for the fourth image if that is no file.
    label: str | None  # None unless the status is "ok".
    score: float  # The estimated probability of the best class, given that the image is of some class.
    status: Literal["ok", "unknown", "unreadable"]
    ranking: tuple[tuple[str, float], ...] = ()  # The five best classes, with their scores.
    nearest: str | None = None  # The name of the most similar support photo.
    crop: tuple[float, ...] | None = None  # The view that counted most: x0, y0, x1, y1, from 0 to 1.


class Classifier:
    """`Classifier().fit("support").predict("photo.jpg")`, where `support` has a folder for each class.

    `threshold` turns on the answer "unknown": below that score or, with "auto", for an image that is further
    from every class than 95% of the support photos are. `base` is the bank of a method that needs one.
    """

    _fit: "_Fit | None" = None

    def __init__(
        self,
        backbone: Backbone | epath.PathLike = "facebook/dinov2-small",
        method: str = "proto",
        *,
        image_size: int | None = None,
        threshold: float | str | None = None,
        base: epath.PathLike | None = None,
    ):
        self.threshold = threshold
        self._method = checks.inductive(method, base is not None)
        self._open(backbone, image_size)
        self._bank = checks.bank(self.backbone, base)
        self._method = self._method.with_bank(len(self._bank))

    @property
    def threshold(self) -> float | str | None:
        return self._threshold

    @threshold.setter
    def threshold(self, value: float | str | None) -> None:
        self._threshold = checks.threshold(value)

    @property
    def classes(self) -> list[str]:
        return list(self._photos.classes)

    @property
    def photos(self) -> list[tuple[str, str]]:
        """The name and class of each support photo."""
        return list(zip(self._photos.names, self._photos.class_names, strict=True))

    def fit(self, images: Any, labels: Any = None, *, skip_unreadable: bool = False) -> Self:
        """Learns afresh from class folders, or from paths, arrays or PIL images with their labels."""
        return self._learn(inputs.labelled(images, labels), None, skip_unreadable)

    def add(self, images: Any, labels: Any = None, *, skip_unreadable: bool = False) -> Self:
        """As `fit`, but keeps what is known. Only photos that their class does not yet have are embedded."""
        known = self._fit.photos if self._fit else None
        return self._learn(inputs.labelled(images, labels), known, skip_unreadable)

    def remove(self, classes: Any = (), *, photos: Any = ()) -> Self:
        """Forgets classes, and photos given by their names in `self.photos` or as the images themselves."""
        kept = np.flatnonzero(~checks.chosen(self._photos, classes, photos))
        if not len(kept):
            raise UserError("That would remove every photo. Use fit to start again.")
        self._fit = _Fit(self._method, self._bank, self._photos.take(kept))
        return self

    def predict(self, images: Any) -> list[Prediction]:
        """One for each image of a folder, list or stack, in order. A lone image gives a list of one."""
        return list(self.stream(images))

    def stream(self, images: Any) -> Iterator[Prediction]:
        """As `predict`, in constant memory however many images there are."""
        if len(self.classes) < 2 and self.threshold != "auto":
            raise UserError(
                f"{self.classes[0]} is the only class. Add another, or set the threshold to auto."
            )
        least = self._fitted.least_similarity if self.threshold == "auto" else -np.inf
        sources, start = inputs.each_image(images), 0
        while chunk := list(itertools.islice(sources, _CHUNK)):
            yield from self._answer(inputs.Sources(chunk, start), least)
            start += len(chunk)

    def review(self) -> Review:
        """Cross-validated accuracy, confused classes, duplicates and photos that look mislabelled."""
        return review(self._photos, self._fitted.held_out, self._fitted.scale)

    def report(
        self, path: epath.PathLike, images: Any = (), predictions: Iterable[Prediction] | None = None
    ) -> None:
        """Writes `review` and the `predictions` for `images`, made now if not given, as one HTML page."""
        settings = {
            "Backbone": os.path.basename(self._source or self.backbone.config.name),
            "Input size": f"{self._method.views['size'] or self.backbone.config.image_size} px",
            "Method": self._method.text,
            "Threshold": "off" if self.threshold is None else self.threshold,
        }
        sources = inputs.Sources(list(inputs.each_image(images)))
        answers = self.stream(sources.items) if predictions is None else predictions
        write_report(path, settings, self._photos, self.review(), sources, answers if len(sources) else ())

    def save(self, path: epath.PathLike) -> None:
        """Stores features and thumbnails, and where the backbone's weights are, but not the weights."""
        storage.check_replaceable(path, "classifier")
        header, arrays = self._photos.stored()
        header |= {
            "backbone": self._source,
            "weights": weights.fingerprint(self.backbone),
            "image_size": self.backbone.config.image_size,
            "method": self._method.text,
            "threshold": self.threshold,
            "scale": self._fitted.scale,
        }
        storage.write_arrays(path, "classifier", header, bank=self._bank, **arrays)

    @classmethod
    def load(cls, path: epath.PathLike, backbone: Backbone | epath.PathLike | None = None) -> Self:
        """`backbone` says where the same weights are now, if they have moved."""
        header, arrays = storage.read_arrays(path, "classifier")
        self = cls.__new__(cls)
        self.threshold, self._bank = header["threshold"], arrays["bank"]
        self._method = checks.inductive(header["method"], len(self._bank) > 0).with_bank(len(self._bank))
        if (source := header["backbone"] if backbone is None else backbone) is None:
            raise UserError(f"{path} was fitted with a backbone in memory. Pass that backbone again.")
        try:
            self._open(source, header["image_size"])
        except UserError as error:
            raise UserError(
                f"Cannot load the backbone of {path} (set it with --backbone). {error}"
            ) from error
        if weights.fingerprint(self.backbone) != header["weights"]:
            raise UserError(
                f"The weights of {self._source or 'this backbone'} are not those that {path} was fitted "
                "with. Give the original ones with --backbone, or fit again."
            )
        self._fit = _Fit(self._method, self._bank, Photos.restore(header, arrays))
        self._fit.scale = header["scale"]
        return self

    def _open(self, backbone: Backbone | epath.PathLike, image_size: int | None) -> None:
        self._source: str | None = None
        if isinstance(backbone, Backbone):
            self.backbone = runs.resized(nnx.clone(backbone), image_size)
        else:
            self.backbone, file = runs.load_backbone(backbone, image_size), storage.locate(backbone)
            self._source = os.fspath(file if file.exists() else backbone)
        checks.view_size(self._method, self.backbone)
        self._viewer = Viewer(self.backbone)

    @property
    def _fitted(self) -> "_Fit":
        if self._fit is None:
            raise UserError("This classifier has no photos yet. Call fit first.")
        return self._fit

    @property
    def _photos(self) -> Photos:
        return self._fitted.photos

    def _learn(self, images: ImageSet, known: Photos | None, skip_unreadable: bool) -> Self:
        images = survey.survey(images, skip_unreadable=skip_unreadable)
        if known:
            had = set(zip(known.class_names, known.digests, strict=True))
            keys = zip(np.array(images.classes)[images.labels], np.asarray(images.digests), strict=True)
            if not len(images := images.take(np.flatnonzero([key not in had for key in keys]))):
                return self
        with progress("Embedding the support", len(images), "photos") as advance:
            photos = embed_photos(Viewer(self.backbone, advance), self._method.views, images)
        self._fit = _Fit(
            self._method, self._bank, known.joined(photos) if known else photos.take(np.arange(len(photos)))
        )
        return self

    def _answer(self, sources: inputs.Sources, least_similarity: float) -> list[Prediction]:
        names = [sources.name(index) for index in range(len(sources))]
        # With a class for each query, the classes that are left say which could be read.
        places = [str(index) for index in range(len(names))]
        images, faults = survey.read_all(
            ImageSet(names, np.arange(len(names)), places, sources), memory=_CHUNK_BYTES
        )
        for fault in faults:
            logger.warning("%s", fault)
        answers = [Prediction(name, None, 0.0, "unreadable") for name in names]
        if not len(images):
            return answers

        photos, (features, boxes) = self._photos, self._viewer.view(self._method.views, images)
        scores, crops = self._fitted.score(features)
        scores = special.softmax(self._fitted.scale * scores.astype(np.float64), axis=1)
        pooled, means = unit(unit(features).sum(1)), unit(photos.class_sums)
        nearest, similarity = (pooled @ photos.units.T).argmax(1), (pooled @ means.T).max(1)
        least_score = self.threshold if isinstance(self.threshold, float) else 0
        for row, place in enumerate(map(int, images.classes)):
            order = np.argsort(-scores[row], kind="stable")[:5]
            ranking = tuple((photos.classes[label], float(scores[row, label])) for label in order)
            crop = (unit(features[row]) @ means[order[0]]).argmax() if crops is None else crops[row, order[0]]
            box = np.sort(boxes[row, crop].reshape(2, 2), axis=0).ravel()  # A mirrored view has x0 > x1.
            known = ranking[0][1] >= least_score and similarity[row] >= least_similarity
            answers[place] = Prediction(
                names[place],
                ranking[0][0] if known else None,
                ranking[0][1],
                "ok" if known else "unknown",
                ranking,
                photos.names[nearest[row]],
                None if np.isnan(box).any() else tuple(box.tolist()),
            )
        return answers


@dataclasses.dataclass(eq=False)
class _Fit:
    """All that follows from one set of photos. Each part is computed once, when it is first needed."""

    method: Method
    bank: np.ndarray
    photos: Photos

    @functools.cached_property
    def score(self) -> fitting.Scorer:
        return fitting.fit(self.method, self.photos.features, self.photos.labels, self.bank)

    @functools.cached_property
    def held_out(self) -> calibration.HeldOut:
        return calibration.cross_validate(self.method, self.photos, self.bank)

    @functools.cached_property
    def scale(self) -> float:
        return calibration.softmax_scale(self.score, self.photos, self.held_out)

    @functools.cached_property
    def least_similarity(self) -> float:
        return calibration.least_similarity(self.photos)
