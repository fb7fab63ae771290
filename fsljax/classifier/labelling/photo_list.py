"""Lists and embeds the photos of a pile and of its support, as one numbered list."""

import dataclasses
import logging
import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from fsljax.classifier import sorting
from fsljax.classifier.classifier import Classifier
from fsljax.classifier.labelling.kept_features import embed_files
from fsljax.classifier.labelling.labels_file import UNWRITABLE
from fsljax.classifier.photos import Photos
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.data.pixels.images import Record
from fsljax.data.pixels.scale import Scale
from fsljax.data.sources import folders

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PhotoList:
    """The readable photos of a pile, followed by those of the support that are not in the pile."""

    photos: Photos
    pile_size: int
    given: list[str]  # The class that the support gives each photo, or "".
    blank: Bool[np.ndarray, " photo"]
    unreadable: list[str]  # The paths of the pile's other images.
    support_records: dict[str, Record]  # By name. A saved classifier's photos have none.

    def record(self, photo: int) -> Record | None:
        """Returns the place to read a photo from, or None if only its thumbnail is known."""
        name = self.photos.names[photo]
        return str(storage.locate(name)) if photo < self.pile_size else self.support_records.get(name)


def list_pile(pile: str) -> list[str]:
    """Returns the paths of the images in a folder, without those that were sorted into a folder inside it."""
    if storage.in_bucket(pile):
        raise UserError(f"A pile must be on a disk, unlike {pile}. Download it first.")
    paths = sorting.without_sorted(folders.list_images(pile), pile)
    if odd := {path for path in paths if UNWRITABLE.search(path.removeprefix(pile))}:
        names = abbreviate(sorted(map(ascii, odd)))
        logger.warning("Leaving out photos whose names a UTF-8 table cannot hold. Rename them: %s.", names)
    if len(odd) == len(paths):
        raise UserError(f"Found no images in {pile}.")
    return [path for path in paths if path not in odd]


def open_photos(
    classifier: Classifier, pile: str, paths: Sequence[str], support: ImageSet | None
) -> PhotoList:
    """Embeds the pile's `paths` and the support, or takes their features from the cache."""
    known = classifier.fitted.photos if classifier.fitted else None
    records: dict[str, Record] = {}
    if support:
        records = {name: support.records[index] for index, name in enumerate(support.names)}
        more = _embed_support(classifier, support, known.pixel_scale if known else {})
        known = known.joined(more) if known else more
    embedded = embed_files(classifier, pile, paths, known.pixel_scale if known else {})
    if embedded is None:
        raise UserError(f"No image in {pile} could be read. The reasons are listed above.")
    photos, blank = embedded
    size, readable, given = len(photos), set(photos.names), [""] * len(photos)
    if known:
        # A support photo that is also in the pile appears once, so that it never has two labels.
        class_of = dict(zip(known.digests.tolist(), known.class_names, strict=True))
        others = known.take(np.flatnonzero(~np.isin(known.digests, photos.digests)).astype(int))
        given = [class_of.get(digest, "") for digest in photos.digests.tolist()] + others.class_names
        blank = np.pad(blank, (0, len(others)))
        photos = dataclasses.replace(
            photos,
            names=photos.names + others.names,
            class_names=given,
            digests=np.concatenate([photos.digests, others.digests]),
            rows=photos.rows.joined(others.rows),
            thumbnails=photos.thumbnails + others.thumbnails,
        )
    return PhotoList(
        photos=photos,
        pile_size=size,
        given=given,
        blank=blank,
        unreadable=[path for path in paths if path not in readable],
        support_records=records,
    )


def _embed_support(classifier: Classifier, support: ImageSet, scale: Scale) -> Photos:
    """Embeds the support. Its features are kept too, if it consists of files on a disk."""
    paths = [str(storage.locate(name)) for name in support.names]
    if not all(map(os.path.isfile, paths)):
        return classifier.embed_photos(survey.survey(support, skip_unreadable=True, scale=scale))
    embedded = embed_files(classifier, os.path.commonpath(list(map(os.path.dirname, paths))), paths, scale)
    if embedded is None:
        raise UserError("No photo of the support could be read. The reasons are listed above.")
    index_of = {path: index for index, path in enumerate(paths)}
    indices = [index_of[path] for path in embedded.photos.names]
    return dataclasses.replace(
        embedded.photos,
        names=[support.names[index] for index in indices],
        class_names=[support.classes[support.labels[index]] for index in indices],
    )
