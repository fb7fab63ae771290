"""The public `Classifier`, which fits, predicts, updates and saves."""

import copy
import dataclasses
import functools
import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from etils import epath
from jaxtyping import Float

from fsljax import __version__, weights
from fsljax.classifier import answering, checks, inputs, scoring, stored, syncing
from fsljax.classifier.candidates import Candidates
from fsljax.classifier.descriptions import Descriptions, spelt_like
from fsljax.classifier.embedding import describe_crop, restore_crop
from fsljax.classifier.findings import Prediction, Review, Suggestion, Support
from fsljax.classifier.fitted import FittedClassifier
from fsljax.classifier.fitting import Fitter
from fsljax.classifier.inputs import ImageInput, Images, Labels
from fsljax.classifier.names import ClassNames, named_classes, open_names
from fsljax.classifier.photos import Photos, embed_photos
from fsljax.classifier.pile import Pile, list_pile
from fsljax.classifier.quality import (
    Opened,
    Quality,
    backbone_title,
    check_pair,
    choose_backbone,
    open_backbones,
)
from fsljax.classifier.review import review
from fsljax.classifier.thresholds import Threshold, parse_threshold
from fsljax.config import DataConfig
from fsljax.core import settings, storage
from fsljax.core.errors import UserError
from fsljax.core.progress import progress, unwatched
from fsljax.core.text import abbreviate
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.data.layout import Layout
from fsljax.features import Features
from fsljax.features.bank import check_bank, given_for
from fsljax.features.embed import Embedder
from fsljax.features.method import Method, parse_method
from fsljax.features.opening import open_source
from fsljax.models import Backbone
from fsljax.models.pair import BackbonePair

logger = logging.getLogger(__name__)

DEFAULT_METHOD = "adapt"
_SUGGESTIONS = 20


class Classifier:
    """Classifies images from a few labelled photos of each class, which are called the support.

    Use it as `Classifier().fit("support").predict("photo.jpg")`, where `support` has a folder for each class.

    `quality="best"` takes two backbones in place of the default one, and also learns from the classes' names,
    as any backbone that reads text does. `descriptions`, a mapping or a CSV file, stands in for the names.
    The classes that it or `classes` names need no photos, so `Classifier(classes=["cat", "dog"])` can predict
    at once.

    `threshold` turns on the answer "unknown". A number rejects an image whose best class has a lower
    probability. "auto" rejects an image that is further from every class than 95% of the held-out support
    photos are, and "auto:10%" makes that 90%.

    `base` gives images or features of the base classes, for a method that needs a bank of them.
    `transductive` allows a method whose answer for one image depends on the other queries.
    """

    _fitted: FittedClassifier | None = None
    _names: ClassNames | None = None  # None if the class names are not used.
    _lock: threading.Lock  # Held while the support changes. Predicting needs no lock.
    _source: str | None  # The path or Hugging Face name of the weights. None for a backbone in memory.

    def __init__(
        self,
        backbone: Backbone | epath.PathLike | None = None,
        method: str = DEFAULT_METHOD,
        *,
        quality: Quality = "fast",
        classes: Labels = (),
        descriptions: Descriptions | None = None,
        image_size: int | None = None,
        threshold: Threshold = None,
        base: epath.PathLike | None = None,
        transductive: bool = False,
    ):
        parsed = parse_method(method)
        self.threshold = threshold
        checks.usable(parsed, base is not None, transductive)
        named = named_classes(classes, descriptions)
        opened = self._open(choose_backbone(backbone, quality, must_read_text=bool(named)), image_size)
        check_pair(parsed, self.backbone)
        self._names = open_names(opened, parsed, named)
        bank = base and open_source(DataConfig(os.fspath(base)), "train", self.backbone)
        if bank:
            origin = {"backbone": self.backbone.config.name, "weights": weights.fingerprint(self.backbone)}
            check_bank("the support", self.backbone.dim, origin, bank)
        self._bind(parsed, bank.as_bank() if bank else None)

    def __getstate__(self) -> dict[str, object]:
        # A lock cannot be pickled, and a copy needs one of its own.
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    @property
    def threshold(self) -> Threshold:
        return self._threshold

    @threshold.setter
    def threshold(self, value: Threshold) -> None:
        self._threshold = parse_threshold(value)

    @property
    def classes(self) -> list[str]:
        return self._require_fit().classes

    @property
    def photos(self) -> list[tuple[str, str]]:
        """The name and class of each support photo."""
        photos = self._require_fit().photos
        return list(zip(photos.names, photos.class_names, strict=True))

    def fit(
        self,
        images: Images | ImageSet,
        labels: Labels | None = None,
        *,
        unlabelled: Images | None = None,
        skip_unreadable: bool = False,
        layout: Layout | None = None,
    ) -> Self:
        """Fits the classifier to class folders, or to images and their labels, and forgets earlier photos.

        An image is a path, an array, a file's bytes or a PIL image. If this or any other change fails, the
        classifier stays as it was.

        The classifier also learns from the `unlabelled` images, which may be of any classes or of none.
        """
        support = inputs.labelled(images, labels, layout)
        pile = list_pile(unlabelled, self._method)
        with self._lock:
            self._learn(support, pile, earlier=None, skip_unreadable=skip_unreadable)
        return self

    def add(
        self,
        images: Images | ImageSet | None = None,
        labels: Labels | None = None,
        *,
        unlabelled: Images | None = None,
        skip_unreadable: bool = False,
        layout: Layout | None = None,
    ) -> Self:
        """Adds photos, given as for `fit`, and fits again. Only new photos are embedded.

        `unlabelled` images take the place of any earlier ones, which otherwise stay in use.
        """
        pile = list_pile(unlabelled, self._method)
        with self._lock:
            classes = self._fitted.photos.classes if self._fitted else None
            support = None if images is None else inputs.labelled(images, labels, layout, known=classes)
            self._learn(support, pile, earlier=self._fitted, skip_unreadable=skip_unreadable)
        return self

    def remove(self, classes: Labels = (), *, photos: Images = ()) -> Self:
        """Forgets classes, and photos given by their names in `self.photos` or as images, and fits again."""
        with self._lock:
            fitted, unwanted = self._require_fit(), inputs.class_names(classes)
            known, names = fitted.photos, self._names and self._names.without(unwanted)
            photographed = [name for name in unwanted if name not in fitted.by_name]
            kept = np.flatnonzero(~checks.chosen(known, photographed, photos))
            if not len(kept) and not (names and names.descriptions):
                raise UserError("That would remove every photo. Use fit to start again.")
            self._fitted, self._names = self._fitter(names).fit(known.take(kept), self._pile), names
        return self

    def sync(
        self,
        images: Images | ImageSet,
        labels: Labels | None = None,
        *,
        skip_unreadable: bool = False,
        layout: Layout | None = None,
    ) -> syncing.SupportChanges:
        """Makes the classifier hold exactly these photos, given as for `fit`, and returns what has changed.

        A photo is recognised by its content, so one that was moved or renamed is not embedded again. A class
        that loses all its photos is forgotten, and one that never had any stays.
        """
        with self._lock:
            known = self._fitted.photos if self._fitted else None
            classes, scale = (known.classes, known.pixel_scale) if known else (None, None)
            support = inputs.spelt_as(inputs.labelled(images, labels, layout, known=classes), classes or ())
            with progress("Reading the support", len(support), "photos") as advance:
                support = survey.survey(
                    support, skip_unreadable=skip_unreadable, scale=scale, advance=advance
                )
            photos, new, changes = syncing.plan(known, support)
            if len(new):
                with progress("Embedding the support", len(new), "photos") as advance:
                    embedded = self.embed_photos(new, advance)
                photos = photos.joined(embedded) if photos else embedded
            assert photos is not None  # A labelled set is never empty.
            checks.warn_of_doubtful_labels(photos)
            gone = set(spelt_like(changes.removed_classes, photos.classes)) - set(photos.classes)
            names = self._names and self._names.without(gone)
            self._fitted, self._names = self._fitter(names).fit(photos, self._pile), names
        return changes

    def predict(self, images: Images) -> list[Prediction]:
        """Returns a prediction for each image of a folder, list or stack, in order.

        A single image gives a list of one.
        """
        return list(self.stream(images))

    def stream(
        self,
        images: Images,
        *,
        advance: Callable[[int], None] | None = None,
        candidates: Candidates | None = None,
    ) -> Iterator[Prediction]:
        """Yields what `predict` returns, in constant memory unless the method is transductive.

        Predictions come a chunk at a time. To show progress sooner, give `advance`, which is called with the
        number of images in each batch that has been processed. The images are added to any `candidates`, so
        that `report` can suggest some to label without embedding them again.
        """
        return self._predictions(self._require_fit(), images, advance, candidates)

    def suggest(self, images: Images, count: int = _SUGGESTIONS) -> list[Suggestion]:
        """Returns the `count` images that are most worth labelling next, or fewer if there are no more.

        They represent the parts of `images` that the classifier doubts. Those that look like no known class
        come last. Before `fit`, they represent all of the images.
        """
        count = settings.convert("count", count, settings.Count)
        return answering.suggestions(self._embed, self._method, self.fitted, images, count)

    def probabilities(self, images: Images) -> Float[np.ndarray, "image classes"]:
        """Returns the probability of every class for each image, ignoring the threshold.

        A blank image gets equal probabilities, and an unreadable one raises UserError.
        """
        return answering.probabilities(self._embed, self._method, self._require_fit(), images)

    def score(
        self,
        images: Images | ImageSet,
        labels: Labels | None = None,
        *,
        skip_unreadable: bool = False,
        layout: Layout | None = None,
    ) -> scoring.Score:
        """Measures the accuracy on labelled test photos, given as for `fit`."""
        fitted = self._require_fit()
        known, classes = fitted.photos, fitted.classes
        test = inputs.spelt_as(inputs.labelled(images, labels, layout, known=classes), classes)
        test = inputs.renamed(test, spelt_like(test.classes, fitted.by_name))
        with progress("Reading the test photos", len(test), "photos") as advance:
            test = survey.survey(
                test, skip_unreadable=skip_unreadable, keep=False, scale=known.pixel_scale, advance=advance
            )
        scoring.check_classes(test, classes)
        with progress("Scoring", len(test), "photos") as advance:
            records = (test.records[index] for index in range(len(test)))
            answers = list(self._predictions(fitted, records, advance))
        return scoring.score(test, answers, fitted, self.threshold)

    def review(self) -> Review:
        """Returns the support's cross-validated accuracy, confusions, duplicates and likely label errors."""
        return review(self._require_fit())

    def report(
        self,
        path: epath.PathLike,
        images: Images = (),
        predictions: Iterable[Prediction] | None = None,
        candidates: Candidates | None = None,
    ) -> None:
        """Writes one HTML page with the findings of `review` and the predictions for `images`.

        The predictions are made now, unless they are given. Given ones need the `candidates` that `stream`
        filled, for the page to suggest images to label.
        """
        from fsljax.report.predictions import write_report

        facts: dict[str, object] = {
            "Backbone": backbone_title(self._source, self.backbone),
            "Input size": f"{self._method.views.size or self.backbone.config.image_size} px",
            "Method": self._method.text,
            "Threshold": "off" if self.threshold is None else self.threshold,
        }
        sources = inputs.Sources(list(inputs.each_image(images)))
        fitted = self._require_fit()
        photos, findings = fitted.photos, review(fitted)
        if fitted.by_name:
            facts["Classes without photos, not tested"] = abbreviate(fitted.by_name)
        if fitted.pile:
            facts["Unlabelled photos"] = f"{len(fitted.pile.digests):,}"
        if predictions is None and len(sources):
            candidates = Candidates(fitted)
            predictions = list(self._predictions(fitted, sources.items, candidates=candidates))
        support = Support(photos.names, photos.class_names, photos.thumbnails)
        write_report(
            path,
            facts,
            photos=support,
            digests=photos.digests.tolist(),
            review=findings,
            queries=sources,
            pixel_scale=photos.pixel_scale,
            predictions=predictions if predictions and len(sources) else (),
            suggestions=candidates.suggest(_SUGGESTIONS) if candidates else (),
        )

    def save(self, path: epath.PathLike) -> None:
        """Writes the method, its fitted state, and the support's features and thumbnails to an npz file.

        The file records where the backbone's weights are, and holds only those that the method has tuned.
        """
        storage.check_replaceable(path, "classifier")
        header, arrays = stored.pack(self._method, self._bank, self._require_fit())
        of_names, text_features = stored.pack_names(self._names, self.classes)
        header |= of_names | {
            "backbone": self._source,
            "weights": weights.fingerprint(self.backbone),
            "image_size": self.backbone.config.image_size,
            "crop": describe_crop(self.backbone.config),
            "threshold": self.threshold,
        }
        storage.write_arrays(path, "classifier", header, **arrays, **text_features)

    def export(self, path: epath.PathLike) -> None:
        """Writes a new ONNX file that computes `probabilities`, with the weights and the threshold."""
        from fsljax.onnx import write_onnx

        write_onnx(path, self.backbone, self._method, self._require_fit(), self.threshold)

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
        contents = stored.unpack(header, arrays)
        checks.usable(contents.method, contents.bank is not None, transductive)
        source = header["backbone"] if backbone is None else backbone
        if source is None:
            raise UserError(f"{path} was fitted with a backbone in memory. Pass that backbone again.")
        self = cls.__new__(cls)
        self.threshold = header["threshold"]
        try:
            opened = self._open(source, header["image_size"], reopening=True)
        except UserError as error:
            raise UserError(
                f"Cannot load the backbone of {path} (set it with --backbone). {error}"
            ) from error
        if not weights.match_fingerprint(self.backbone, header["weights"]):
            raise UserError(
                f"The weights of {self._source or 'this backbone'} are not those that {path} was fitted "
                "with, or its code has changed. Give the original with --backbone, or fit again."
            )
        restore_crop(self.backbone, header.get("crop"))
        self._bind(contents.method, contents.bank)
        self._names = names = stored.unpack_names(header, arrays, opened.main_source)
        if header["code"] == contents.method.code:
            self._fitted = self._fitter(names).restore(contents)
        else:
            logger.warning(
                "The code of %s has changed since %s was saved. Fitting again.", self._method.text, path
            )
            self._fitted = self._fitter(names).fit(contents.photos, contents.pile)
        return self

    @property
    def source(self) -> str | None:
        """The path or Hugging Face name of the backbone's weights. None for a backbone in memory."""
        return self._source

    @property
    def method(self) -> Method:
        return self._method

    @property
    def fitted(self) -> FittedClassifier | None:
        return self._fitted or self._zero_shot

    @property
    def feature_space(self) -> str:
        """A text that is equal for two classifiers only if `embed_photos` gives both the same features."""
        method, config = self._method, self.backbone.config
        wanted = [method.views.describe(), method.code, method.needs.readouts, method.needs.pixels]
        return json.dumps([__version__, weights.fingerprint(self.backbone), repr(config), wanted])

    def embed_photos(self, images: ImageSet, advance: Callable[[int], None] = unwatched) -> Photos:
        """Embeds surveyed images as this classifier's support is embedded, without learning from them."""
        return embed_photos(Embedder(self.backbone, advance), self._method, images)

    def with_photos(self, photos: Photos) -> Self:
        """Returns a copy that is fitted to photos from `embed_photos`, in place of this one's own."""
        other = copy.copy(self)
        other._fitted = self._fitter(self._names).fit(photos, self._pile)
        return other

    def _open(
        self, backbone: Backbone | epath.PathLike, image_size: int | None, reopening: bool = False
    ) -> Opened:
        """Loads the backbone. Both `__init__` and `load` begin a classifier with this."""
        opened = open_backbones(backbone, image_size, reopening)
        self.backbone, self._source = opened.backbone, opened.source
        # A classifier's view is exactly central, as in saved classifiers and in the recipe of an ONNX export.
        self.backbone.config = dataclasses.replace(self.backbone.config, crop_rounding="none")
        self._embed = Embedder(self.backbone)
        self._lock = threading.Lock()
        return opened

    def _bind(self, method: Method, bank: Features | None) -> None:
        """Stores the method, after giving its learner what it needs of the bank and the backbone."""
        self.backbone.check_size(method.views.size or self.backbone.config.image_size)
        self._method = method.bind(given_for(method.needs, bank, self.backbone))
        self._bank = bank

    @functools.cached_property
    def _zero_shot(self) -> FittedClassifier | None:
        """What answers before any photo is given, if the user has named classes.

        It is made on first use, so that a classifier that is given photos embeds all names in one go.
        """
        names = self._names
        return self._fitter(names).fit(Photos.none()) if names and names.descriptions else None

    def _require_fit(self) -> FittedClassifier:
        if (fitted := self.fitted) is None:
            raise UserError("This classifier has no photos yet. Call fit first.")
        return fitted

    def _fitter(self, names: ClassNames | None) -> Fitter:
        return Fitter(self._method, isinstance(self.backbone, BackbonePair), names, self.threshold)

    @property
    def _pile(self) -> Pile | None:
        return self._fitted.pile if self._fitted else None

    def _learn(
        self,
        images: ImageSet | None,
        unlabelled: Sequence[ImageInput] | None,
        earlier: FittedClassifier | None,
        skip_unreadable: bool,
    ) -> None:
        """Fits the classifier to the new images and what `earlier` holds. The caller holds the lock."""
        known, pile = (earlier.photos, earlier.pile) if earlier else (None, None)
        photos = known if images is None else self._extended(known, images, skip_unreadable)
        if not photos:
            raise UserError(
                "This classifier has no labelled photos yet, and cannot learn from unlabelled ones alone. "
                "Give some with --support."
            )
        if unlabelled is not None:
            pile = Pile.embed(self.backbone, self._method, unlabelled, photos) if unlabelled else None
        elif photos is known:
            return
        self._fitted = self._fitter(self._names).fit(photos, pile)

    def _extended(self, known: Photos | None, images: ImageSet, skip_unreadable: bool) -> Photos:
        """Returns the `known` photos together with `images`, or `known` itself if no image is new."""
        scale = None
        if known:
            images, scale = inputs.spelt_as(images, known.classes), known.pixel_scale
        with progress("Reading the support", len(images), "photos") as advance:
            images = survey.survey(images, skip_unreadable=skip_unreadable, scale=scale, advance=advance)
        if known:
            images = images.take(np.flatnonzero(~known.holds(images)))
            if not len(images):
                return known
        with progress("Embedding the support", len(images), "photos") as advance:
            photos = embed_photos(Embedder(self.backbone, advance), self._method, images)
        if known:
            photos = known.joined(photos)
        checks.warn_of_doubtful_labels(photos)
        return photos

    def _predictions(
        self,
        fitted: FittedClassifier,
        images: Images,
        advance: Callable[[int], None] | None = None,
        candidates: Candidates | None = None,
    ) -> Iterator[Prediction]:
        embed = dataclasses.replace(self._embed, advance=advance) if advance else self._embed
        return answering.predictions(embed, self._method, fitted, images, self.threshold, candidates)
