"""Holds the unlabelled photos that a classifier learns from, by `learners/self_training.py`."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, UInt64

from fsljax.classifier import queries
from fsljax.classifier.inputs import ImageInput, Images, each_image
from fsljax.classifier.photos import Photos, embed_rows, signatures, thumbnails
from fsljax.core.errors import UserError
from fsljax.core.progress import progress
from fsljax.data import copies
from fsljax.data.dataset import ImageSet
from fsljax.features.embed import Embedder
from fsljax.features.method import Method
from fsljax.learners import Learner, Rows
from fsljax.learners.self_training import SelfTrained
from fsljax.models import Backbone

logger = logging.getLogger(__name__)

# Of a larger pile, a random sample is used, which bounds the time and the memory. Its size is this number
# for each class, within these limits.
_PER_CLASS = 25
_SAMPLE_LIMITS = 1000, 3000


@dataclasses.dataclass(frozen=True, eq=False)
class Pile:
    """Embedded photos without labels. They are distinct, and sorted so that their order has no effect."""

    digests: UInt64[np.ndarray, " photo"]
    rows: Rows
    signatures: copies.Signatures

    @classmethod
    def embed(cls, backbone: Backbone, method: Method, images: Sequence[ImageInput], support: Photos) -> Self:
        """Reads and embeds the images or a sample of them. Blank and unreadable ones are left out."""
        size = int(np.clip(_PER_CLASS * len(support.classes), *_SAMPLE_LIMITS))
        if len(images) > size:
            logger.info("Learning from a random %d of the %d unlabelled images.", size, len(images))
            images = [images[i] for i in np.sort(np.random.default_rng(0).permutation(len(images))[:size])]
        digests, rows, found = [], [], []
        with progress("Embedding the unlabelled images", len(images), "images") as advance:
            embed = Embedder(backbone, advance)
            for pictures in queries.read_pictures(images, support.pixel_scale, skipped=advance):
                digests.append(np.asarray(pictures.digests))
                rows.append(embed_rows(embed, method, pictures))
                found.append(signatures(thumbnails(pictures)))
        if not rows:
            raise UserError(
                "Every unlabelled image is blank or unreadable, so there is nothing to learn from."
            )
        distinct, first = np.unique(np.concatenate(digests), return_index=True)
        return cls(distinct, rows[0].joined(*rows[1:])[first], np.concatenate(found)[first])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(arrays["digests"], Rows.from_arrays(arrays), arrays["signatures"])

    def arrays(self) -> dict[str, np.ndarray]:
        return self.rows.arrays() | {"digests": self.digests, "signatures": self.signatures}

    def rows_for(self, embed: Embedder, method: Method, images: ImageSet) -> Rows:
        """Returns the features of surveyed images, and embeds only those that are not in this pile."""
        digests = np.asarray(images.digests)
        held = np.isin(digests, self.digests)
        rows = self.rows[self.digests.searchsorted(digests[held])]
        embed.advance(len(rows))
        if not held.all():
            rows = rows.joined(embed_rows(embed, method, images.take(np.flatnonzero(~held))))
        return rows[np.argsort(np.r_[np.flatnonzero(held), np.flatnonzero(~held)])]

    def wrap(self, learner: Learner, support: Photos) -> Learner:
        """Returns a learner that learns from this pile too.

        Copies of support photos are left out, since a photo that is held out must not be in the fit.
        """
        kept = np.flatnonzero(~LabelledPictures(support).holds(self.digests, self.signatures))
        if not len(kept):
            logger.warning("Every unlabelled image is a near copy of a labelled one, so none is used.")
            return learner
        groups = np.unique(copies.group_copies(self.signatures[kept]), return_inverse=True)[1]
        return SelfTrained.wrapping(learner, self.rows[kept], groups)


class LabelledPictures:
    """Recognises the support photos and their near copies among other images."""

    def __init__(self, support: Photos):
        self._digests = support.digests
        self._index = copies.CopyIndex(signatures(support.thumbnails))

    def holds(
        self, digests: UInt64[np.ndarray, " image"], found: copies.Signatures
    ) -> Bool[np.ndarray, " image"]:
        return np.isin(digests, self._digests) | (self._index.find(found) >= 0)


def list_pile(images: Images | None, method: Method) -> list[ImageInput] | None:
    """Lists the unlabelled images, if any are given, and raises UserError if the method cannot use them."""
    if images is None:
        return None
    check_learns_from_pile(method)
    return list(each_image(images))


def check_learns_from_pile(method: Method) -> None:
    """Raises UserError if the method cannot use unlabelled images."""
    needs = method.needs
    if needs.queries:
        raise UserError(f"The method {method.text} learns from the queries already. Leave out --unlabelled.")
    if needs.pixels or needs.views:
        raise UserError(
            f"The method {method.text} is too slow to fit to a pile of images. Leave out --unlabelled, or "
            "use a method with one feature for each image, such as adapt."
        )
