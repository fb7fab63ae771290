"""The public `Labelling`: the loop of suggesting, labelling, correcting and saving."""

import dataclasses
import logging
import operator
import os
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from etils import epath
from jaxtyping import Int

from fsljax.classifier import prediction_table, previews, sorting
from fsljax.classifier.classifier import Classifier
from fsljax.classifier.findings import Prediction
from fsljax.classifier.labelling.findings import ClassCount, LabellingProgress, PhotoAnswer
from fsljax.classifier.labelling.label_book import LabelBook
from fsljax.classifier.labelling.labels_file import LabelsFile
from fsljax.classifier.labelling.live import LiveClassifier, WholePile, has_class
from fsljax.classifier.labelling.photo_list import list_pile, open_photos
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.dataset import ImageSet
from fsljax.data.labels.own_tables import NO_CLASS
from fsljax.data.pixels.images import UnreadableImage
from fsljax.learners.driver import steady_shapes

logger = logging.getLogger(__name__)

_RANKED = 3  # An answer lists this many of the best classes.
_RECENT = 50  # The running accuracy covers this many labels.


class Labelling:
    """Labels the photos in the folder `pile` with a classifier's help, and keeps the labels in a CSV file.

    `classifier` chooses the backbone and the method, and is never changed. Any photos that it holds, and
    those of `support`, count as labelled. A photo is given by its index in `paths`, where the pile comes
    first. The label `NO_CLASS` means "none of these". Several threads may use one `Labelling`.
    """

    NO_CLASS = NO_CLASS

    def __init__(
        self,
        pile: epath.PathLike,
        labels: epath.PathLike,
        classifier: Classifier | None = None,
        support: ImageSet | None = None,
    ) -> None:
        self.pile = os.fspath(pile)
        listed, file = list_pile(self.pile), LabelsFile(labels)
        self._classifier = classifier or Classifier()
        method = self._classifier.method
        if method.needs.pixels or method.needs.queries:
            raise UserError(
                f"The method {method.text} is too slow to fit after every label. Label with the default, and "
                "then give the labels to fsljax predict."
            )
        self._opened = open_photos(self._classifier, self.pile, listed, support)
        self.paths = self._opened.photos.names
        self._size = self._opened.pile_size
        self._names = [path.removeprefix(self.pile).lstrip("/") for path in self.paths[: self._size]]
        self._live = LiveClassifier(self._classifier, self._opened.photos, self._opened.blank)
        self._book = LabelBook(file, self.pile, self._names, self._opened.given, self._live.named_classes)
        self._shown: dict[int, str] = {}  # The last guess that was returned for each photo, while unlabelled.

    def label(self, labels: Mapping[int, str | None]) -> None:
        """Labels photos, creating classes as needed, or removes the labels that are None."""
        if (self._indices(labels) >= self._size).any():
            raise UserError("Only photos of the pile can be labelled.")
        self._book.label({int(photo): label for photo, label in labels.items()}, self._shown)

    def add_class(self, name: str) -> None:
        self._book.add_class(name)

    def rename_class(self, old: str, new: str) -> str:
        """Renames a class, or merges it into `new` if that exists, and returns its name from now on."""
        new = self._book.rename_class(old, new)
        self._shown = {photo: new if guess == old else guess for photo, guess in self._shown.copy().items()}
        return new

    def remove_class(self, name: str) -> None:
        """Removes a class, whose photos then have no label."""
        self._book.remove_class(name)

    def undo(self) -> list[int]:
        """Takes back the last change of labels or classes, and returns the photos that it concerned."""
        return self._book.undo()

    def answers(self, photos: Iterable[int]) -> list[PhotoAnswer]:
        """Returns each photo's label or, if it has none, the guess of a classifier that knows all labels."""
        indices, labels = self._indices(photos), self._book.labels()
        guesses = self._live.guesses(labels, indices[labels[indices] == ""])
        found = {}
        for row, photo in enumerate(guesses.photos.tolist()):
            best = np.argsort(-guesses.probabilities[row], kind="stable")[:_RANKED]
            ranking = tuple((guesses.classes[k], float(guesses.probabilities[row, k])) for k in best)
            found[photo] = PhotoAnswer(photo, self._name(photo), None, guesses.best[row] or None, ranking)
            self._shown[photo] = guesses.best[row]
        return [found.get(p) or self._labelled(p, labels[p]) for p in indices.tolist()]

    def suggest(self, count: int = 20, skipped: Iterable[int] = ()) -> list[PhotoAnswer]:
        """Returns the photos that are most worth labelling next, as `Classifier.suggest` would.

        Unlike that, it may return near copies of labelled photos, since the user has to sort those too.
        """
        return self.answers(
            self._live.suggest(self._book.labels(), self._size, count, self._indices(skipped))
        )

    def gallery(self, name: str, *, labelled: bool = False) -> list[int]:
        """Returns the pile's photos that are guessed to be of a class, or else those labelled with it.

        The doubtful come first. The class "" holds the photos that have no guess yet.
        """
        whole = self._whole_pile()
        if labelled:
            photos = np.flatnonzero(whole.labels[: self._size] == name)
            return photos[np.argsort(self._held_out_scores(whole)[photos], kind="stable")].tolist()
        guesses = whole.guesses
        rows = np.flatnonzero(guesses.best == name)
        # Among photos of no class, the doubtful are those that most look like some class.
        doubt = guesses.scores[rows] * (-1 if name == NO_CLASS else 1)
        return guesses.photos[rows[np.argsort(doubt, kind="stable")]].tolist()

    def nearest(self, photo: int, count: int = 4) -> list[PhotoAnswer]:
        """Returns the labelled photos that are most like this one."""
        labels, (photo,) = self._book.labels(), self._indices([photo])
        return [self._labelled(p, labels[p]) for p in self._live.nearest(labels, photo, count).tolist()]

    def progress(self, *, wait: bool = True) -> LabellingProgress:
        """Counts the labels and guesses. Without `wait`, the guesses may be those from before a change."""
        whole = self._whole_pile() if wait else self._live.latest
        labels, book = self._book.labels(), self._book
        labelled, guessed, expected = Counter(labels[: self._size]), Counter[str](), None
        if whole:
            still_open = labels[whole.guesses.photos] == ""
            guessed.update(whole.guesses.best[still_open])
            if (classed := still_open & has_class(whole.guesses.best)).any():
                expected = float(whole.guesses.scores[classed].mean())
        recent = book.guesses_were_right()[-_RECENT:]
        return LabellingProgress(
            photos=self._size,
            labelled=self._size - labelled[""],
            classes=[
                ClassCount(name, labelled[name], guessed[name], of_support=name in book.support_classes)
                for name in (*book.classes, NO_CLASS)
            ],
            recent=(sum(recent), len(recent)),
            expected_accuracy=expected,
            last_change=book.last_change,
            last_change_is_outside=book.last_change_is_outside,
            is_current=whole is not None and whole.labels is labels,
        )

    def picture(self, photo: int, side: int = previews.GALLERY_SIDE) -> bytes:
        """Returns a photo as a JPEG file of at most this size, or its thumbnail if the photo has gone."""
        (photo,), opened = self._indices([photo]), self._opened
        if (record := opened.record(photo)) is not None:
            try:
                return previews.jpeg(
                    previews.preview(record, self.paths[photo], side, opened.photos.pixel_scale)
                )
            except UnreadableImage as error:
                logger.warning("%s", error)
        return opened.photos.thumbnails[photo]

    def classifier(self) -> Classifier:
        """Returns a new classifier that has learnt every photo that has a class."""
        labels = self._book.labels()
        if not (has_class(labels).any() or self._live.named_classes):
            raise UserError("No photo has a class yet. Label some first.")
        return self._classifier.with_photos(self._live.support(labels))

    def predictions(self) -> list[Prediction]:
        """Returns the answer for each photo of the pile. A labelled photo has its label, and a score of 1."""
        whole = self._whole_pile()
        unlabelled, found = whole.guesses.photos, {}
        if whole.fitted and len(unlabelled):
            with steady_shapes():
                paths = [self.paths[photo] for photo in unlabelled]
                answers = whole.fitted.predictions(paths, self._opened.photos.rows[unlabelled], None)
                for photo, best, answer in zip(unlabelled.tolist(), whole.guesses.best, answers, strict=True):
                    refused = dataclasses.replace(answer, label=None, status="unknown")
                    found[photo] = refused if best == NO_CLASS else answer
        for photo in np.flatnonzero(has_class(whole.labels[: self._size])).tolist():
            found[photo] = Prediction(self.paths[photo], whole.labels[photo], 1.0, "ok")
        answers_in_order = [
            found.get(p) or Prediction(self.paths[p], None, 0.0, "unknown") for p in range(self._size)
        ]
        return answers_in_order + [
            Prediction(path, None, 0.0, "unreadable") for path in self._opened.unreadable
        ]

    def save_answers(self, path: epath.PathLike) -> None:
        """Writes `predictions` as the CSV file of `fsljax predict`."""
        prediction_table.check_replaceable(path)
        lines = map(prediction_table.csv_line, self.predictions())
        with storage.writing(path, text=True) as file:
            file.writelines([prediction_table.HEADER, *lines])

    def sort_into(self, folder: epath.PathLike) -> sorting.SortedCounts:
        """Puts each photo into `folder/CLASS` or `folder/unknown`, as `fsljax predict --sort-into` does."""
        sorting.check_destination(folder, [self.pile])
        return sorting.sort_into(folder, self.predictions())

    def _whole_pile(self) -> WholePile:
        return self._live.whole_pile(self._book.labels())

    def _name(self, photo: int) -> str:
        return self._names[photo] if photo < self._size else self.paths[photo]

    def _labelled(self, photo: int, label: str) -> PhotoAnswer:
        return PhotoAnswer(photo, self._name(photo), label, None, ())

    def _indices(self, photos: Iterable[int]) -> Int[np.ndarray, " photo"]:
        indices = [operator.index(photo) for photo in photos]
        if strays := [photo for photo in indices if not 0 <= photo < len(self.paths)]:
            raise UserError(
                f"There is no photo {strays[0]}. They are numbered from 0 to {len(self.paths) - 1}."
            )
        return np.array(indices, int)

    def _held_out_scores(self, whole: WholePile) -> np.ndarray:
        """Returns each photo's probability of its own label while it was held out, or 1 if it was not."""
        scores = np.ones(len(self.paths))
        if whole.fitted and whole.fitted.photos:
            with steady_shapes():
                held = whole.fitted.calibrated.held_out
            photo_of = {path: photo for photo, path in reversed(list(enumerate(self.paths)))}
            scores[[photo_of[whole.fitted.photos.names[row]] for row in held.photos]] = held.own_probability
        return scores
