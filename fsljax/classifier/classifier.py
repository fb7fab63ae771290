"""The public `Classifier`, which fits, predicts, updates and saves."""

import itertools
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from etils import epath
from jaxtyping import Float

from fsljax import weights
from fsljax.classifier import checks, inputs, scoring, stored
from fsljax.classifier.embedding import DEFAULT_BACKBONE, open_backbone
from fsljax.classifier.findings import Prediction, Review, Support
from fsljax.classifier.fit import Fit
from fsljax.classifier.photos import Photos, embed_photos, embed_rows
from fsljax.classifier.review import review
from fsljax.config import DataConfig
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.data.layout import Layout
from fsljax.features import Features
from fsljax.features.bank import check_bank, given_for
from fsljax.features.embed import Embedder
from fsljax.features.method import Method, parse_method
from fsljax.features.opening import open_source
from fsljax.models import Backbone

logger = logging.getLogger(__name__)

DEFAULT_METHOD = "adapt"
_CHUNK = 256  # The number of queries that are held in memory at once.
_CHUNK_BYTES = 64 * 2**20  # A chunk that exceeds this is decoded again when it is embedded.
_UPDATE_LOCK = threading.Lock()  # Predicting needs no lock: it keeps using the `Fit` that it began with.


class Classifier:
    """Classifies images from a few labelled photos of each class, which are called the support.

    Use it as `Classifier().fit("support").predict("photo.jpg")`, where `support` has a folder for each class.

    `threshold` turns on the answer "unknown". A number rejects an image whose best class has a lower
    probability. "auto" rejects an image that is further from every class than 95% of the held-out support
    photos are, and "auto:10%" makes that 90%.

    `base` gives images or features of the base classes, for a method that needs a bank of them.
    `transductive` allows a method whose answer for one image depends on the other queries.
    """

    _fit: Fit | None = None
    _source: str | None  # The path or Hugging Face name of the weights. None for a backbone in memory.

    def __init__(
        self,
        backbone: Backbone | epath.PathLike = DEFAULT_BACKBONE,
        method: str = DEFAULT_METHOD,
        *,
        image_size: int | None = None,
        threshold: float | str | None = None,
        base: epath.PathLike | None = None,
        transductive: bool = False,
    ):
        parsed = parse_method(method)
        self.threshold = threshold
        checks.usable(parsed, base is not None, transductive)
        self._open(backbone, image_size)
        bank = base and open_source(DataConfig(os.fspath(base)), "train", self.backbone)
        if bank:
            origin = {"backbone": self.backbone.config.name, "weights": weights.fingerprint(self.backbone)}
            check_bank("the support", self.backbone.dim, origin, bank)
        self._bind(parsed, bank.as_bank() if bank else None)

    @property
    def threshold(self) -> float | str | None:
        return self._threshold

    @threshold.setter
    def threshold(self, value: float | str | None) -> None:
        self._threshold = checks.threshold(value)

    @property
    def classes(self) -> list[str]:
        return list(self._fitted.photos.classes)

    @property
    def photos(self) -> list[tuple[str, str]]:
        """The name and class of each support photo."""
        photos = self._fitted.photos
        return list(zip(photos.names, photos.class_names, strict=True))

    def fit(
        self, images: Any, labels: Any = None, *, skip_unreadable: bool = False, layout: Layout | None = None
    ) -> Self:
        """Replaces the support with class folders, or with images and their labels.

        An image is a path, an array, a file's bytes or a PIL image. The photos are embedded now, and the
        learner is fitted when it is first needed.
        """
        return self._learn(inputs.labelled(images, labels, layout), skip_unreadable, afresh=True)

    def add(
        self, images: Any, labels: Any = None, *, skip_unreadable: bool = False, layout: Layout | None = None
    ) -> Self:
        """Adds photos, given as for `fit`. Only photos that their class does not yet have are embedded."""
        return self._learn(inputs.labelled(images, labels, layout), skip_unreadable)

    def _learn(self, images: ImageSet, skip_unreadable: bool, afresh: bool = False) -> Self:
        with _UPDATE_LOCK:
            known = self._fit.photos if self._fit and not afresh else None
            images = inputs.spelt_as(images, known.classes) if known else images
            scale = known.pixel_scale if known else None
            images = survey.survey(images, skip_unreadable=skip_unreadable, scale=scale)
            if known:
                known_keys = set(zip(known.class_names, known.digests, strict=True))
                keys = zip(np.array(images.classes)[images.labels], np.asarray(images.digests), strict=True)
                images = images.take(np.flatnonzero([key not in known_keys for key in keys]))
                if not len(images):
                    return self
            with progress("Embedding the support", len(images), "photos") as advance:
                photos = embed_photos(Embedder(self.backbone, advance), self._method, images)
            fit = self._keep(known.joined(photos) if known else photos)
            checks.warn_of_doubtful_labels(fit.photos)
        return self

    def remove(self, classes: Any = (), *, photos: Any = ()) -> Self:
        """Forgets classes, and photos given by their names in `self.photos` or as the images themselves."""
        with _UPDATE_LOCK:
            known = self._fitted.photos
            kept = np.flatnonzero(~checks.chosen(known, classes, photos))
            if not len(kept):
                raise UserError("That would remove every photo. Use fit to start again.")
            self._keep(known.take(kept))
        return self

    def predict(self, images: Any) -> list[Prediction]:
        """Returns a prediction for each image of a folder, list or stack, in order.

        A single image gives a list of one.
        """
        return list(self.stream(images))

    def stream(self, images: Any) -> Iterator[Prediction]:
        """Yields what `predict` returns, in constant memory unless the method is transductive."""
        fit, threshold = self._fitted, self.threshold
        checks.can_answer(fit, threshold)
        for sources in _chunks(fit, images):
            read = _read(fit, sources)
            readable, faults = read.images, read.faults
            names = [sources.name(i) for i in range(len(sources))]
            for fault in faults:
                logger.warning("%s", fault)
            answers = [Prediction(name, None, 0.0, "unreadable") for name in names]
            # Blank images keep the answer "unknown", and the others get their real answer below.
            for index in read.kept:
                answers[index] = Prediction(names[index], None, 0.0, "unknown")
            if len(readable) and len(seen := readable.take(np.flatnonzero(~np.asarray(readable.blank)))):
                found = fit.answers(seen.names, embed_rows(self._embed, self._method, seen), threshold)
                for index, answer in zip(read.kept[~np.asarray(readable.blank)], found, strict=True):
                    answers[index] = answer
            yield from answers

    def probabilities(self, images: Any) -> Float[np.ndarray, "image classes"]:
        """Returns the probability of every class for each image, ignoring the threshold.

        A blank image gets equal probabilities, and an unreadable one raises UserError.
        """
        fit = self._fitted
        way = len(fit.photos.classes)
        found = [np.zeros((0, way))]
        for sources in _chunks(fit, images):
            readable, faults = _read(fit, sources)
            if faults:
                raise UserError(faults[0])
            scores = fit.fitted(embed_rows(self._embed, self._method, readable)).scores
            found.append(np.where(np.asarray(readable.blank)[:, None], 1 / way, fit.probabilities(scores)))
        return np.concatenate(found)

    def score(
        self, images: Any, labels: Any = None, *, skip_unreadable: bool = False, layout: Layout | None = None
    ) -> scoring.Score:
        """Measures the accuracy on labelled test photos, given as for `fit`."""
        known = self._fitted.photos
        test = inputs.spelt_as(inputs.labelled(images, labels, layout), known.classes)
        test = survey.survey(test, skip_unreadable=skip_unreadable, keep=False, scale=known.pixel_scale)
        scoring.check_classes(test, known)
        with progress("Scoring", len(test), "photos") as advance:
            answers = self.stream(test.records[index] for index in range(len(test)))
            return scoring.score(test, answers, known, advance)

    def review(self) -> Review:
        """Returns the support's cross-validated accuracy, confusions, duplicates and likely label errors."""
        return review(self._fitted)

    def report(
        self, path: epath.PathLike, images: Any = (), predictions: Iterable[Prediction] | None = None
    ) -> None:
        """Writes one HTML page with the findings of `review` and the predictions for `images`.

        The predictions are made now, unless they are given.
        """
        from fsljax.report.predictions import write_report

        settings = {
            "Backbone": os.path.basename(self._source or self.backbone.config.name),
            "Input size": f"{self._method.views.size or self.backbone.config.image_size} px",
            "Method": self._method.text,
            "Threshold": "off" if self.threshold is None else self.threshold,
        }
        sources = inputs.Sources(list(inputs.each_image(images)))
        fit = self._fitted
        photos = fit.photos
        answers = self.stream(sources.items) if predictions is None else predictions
        support = Support(photos.names, photos.class_names, photos.thumbnails)
        write_report(
            path,
            settings,
            photos=support,
            review=review(fit),
            queries=sources,
            pixel_scale=photos.pixel_scale,
            predictions=answers if len(sources) else (),
        )

    def save(self, path: epath.PathLike) -> None:
        """Writes the method, its fitted state, and the support's features and thumbnails to an npz file.

        The file records where the backbone's weights are, and holds only those that the method has tuned.
        """
        storage.check_replaceable(path, "classifier")
        fit = self._fitted
        header, arrays = stored.pack(self._method, self._bank, fit.photos, fit.fitted.state())
        header |= {
            "backbone": self._source,
            "weights": weights.fingerprint(self.backbone),
            "image_size": self.backbone.config.image_size,
            "threshold": self.threshold,
            "scale": fit.scale,
        }
        storage.write_arrays(path, "classifier", header, **arrays)

    def export(self, path: epath.PathLike) -> None:
        """Writes a new ONNX file that computes `probabilities` and includes the backbone's weights."""
        from fsljax.onnx import write_onnx

        write_onnx(path, self.backbone, self._method, self._fitted)

    @classmethod
    def load(
        cls,
        path: epath.PathLike,
        backbone: Backbone | epath.PathLike | None = None,
        *,
        transductive: bool = False,
    ) -> Self:
        """Reads a file that `save` wrote. `backbone` says where the same weights are, if they have moved."""
        header, arrays = storage.read_arrays(path, "classifier")
        method, bank, photos, state = stored.unpack(header, arrays)
        checks.usable(method, bank is not None, transductive)
        source = header["backbone"] if backbone is None else backbone
        if source is None:
            raise UserError(f"{path} was fitted with a backbone in memory. Pass that backbone again.")
        self = cls.__new__(cls)
        self.threshold = header["threshold"]
        try:
            self._open(source, header["image_size"])
        except UserError as error:
            raise UserError(
                f"Cannot load the backbone of {path} (set it with --backbone). {error}"
            ) from error
        if not weights.same_fingerprint(header["weights"], weights.fingerprint(self.backbone)):
            raise UserError(
                f"The weights of {self._source or 'this backbone'} are not those that {path} was fitted "
                "with, or its code has changed. Give the original with --backbone, or fit again."
            )
        self._bind(method, bank)
        fit = self._keep(photos)
        if header["code"] == method.code:
            fit.scale = header["scale"]
            fit.fitted.restore(state)
        else:
            logger.warning("The code of %s has changed since %s was saved. Fitting again.", method.text, path)
        return self

    def _open(self, backbone: Backbone | epath.PathLike, image_size: int | None) -> None:
        self.backbone = open_backbone(backbone, image_size)
        self._source = None
        if not isinstance(backbone, Backbone):
            self._source = os.fspath(backbone if weights.hub.is_name(backbone) else storage.locate(backbone))
        self._embed = Embedder(self.backbone)

    def _bind(self, method: Method, bank: Features | None) -> None:
        """Stores the method, after giving its learner what it needs of the bank and the backbone."""
        self.backbone.check_size(method.views.size or self.backbone.config.image_size)
        self._method = method.bind(given_for(method.needs, bank, self.backbone))
        self._bank = bank

    def _keep(self, photos: Photos) -> Fit:
        """Makes `photos` the support, and returns the new `Fit`."""
        self._fit = Fit(self._method.learner, photos)
        return self._fit

    @property
    def _fitted(self) -> Fit:
        if self._fit is None:
            raise UserError("This classifier has no photos yet. Call fit first.")
        return self._fit


def _chunks(fit: Fit, images: Any) -> Iterator[inputs.Sources]:
    """Splits the queries into chunks. A transductive method gets all of them in a single chunk."""
    sources, start = inputs.each_image(images), 0
    while chunk := list(itertools.islice(sources, None if fit.learner.needs.queries else _CHUNK)):
        checks.warn_of_few_queries(fit, len(chunk))
        yield inputs.Sources(chunk, start)
        start += len(chunk)


def _read(fit: Fit, sources: inputs.Sources) -> survey.ReadResult:
    """Returns the readable queries, and an error message for each of the others."""
    return survey.read_all(
        inputs.unlabelled(sources), memory=_CHUNK_BYTES, scale=fit.photos.pixel_scale, apart=True
    )
