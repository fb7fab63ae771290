"""Checks a classifier's arguments, and converts them to the form that it works with."""

import itertools
import logging
import os

import numpy as np
from jaxtyping import Bool

from fsljax.classifier import inputs
from fsljax.classifier.photos import Photos
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.pixels.images import read
from fsljax.data.survey import digest
from fsljax.features.bank import no_bank
from fsljax.features.method import Method

logger = logging.getLogger(__name__)


def usable(parsed: Method, has_bank: bool, transductive: bool) -> None:
    """Raises UserError unless a classifier can use this method with these options."""
    text = parsed.text
    if parsed.needs.queries and not transductive:
        raise UserError(
            f"The method {text} is transductive: an image's answer would depend on the other queries. "
            "Pass --transductive if that suits you, or choose another method."
        )
    if parsed.needs.validation:
        raise UserError(
            f"The method {text} tunes on validation classes, which a classifier does not have. "
            "Run it with `fsljax evaluate`, and give the method that it chooses."
        )
    if parsed.views.true_boxes:
        raise UserError(f"The method {text} needs true boxes, which queries lack. Use center or crops.")
    if parsed.needs.bank and not has_bank:
        raise no_bank(text)
    if has_bank and not parsed.needs.bank:
        raise UserError(f"The method {text} uses no base classes. Leave out --base, or use tcpr.")


def warn_of_few_queries(queries: int, way: int) -> None:
    """Warns if a transductive method is given too few queries for its assumption to hold."""
    if queries < way:
        logger.warning(
            "A transductive method expects queries of every class, but there are fewer queries than classes. "
            "Its answers may have little to do with the images."
        )


def warn_of_doubtful_labels(photos: Photos) -> None:
    """Warns of class names that differ only in letter case, and of identical photos in two classes."""
    alike = [
        f"{a} and {b}"
        for a, b in itertools.pairwise(sorted(photos.classes, key=str.casefold))
        if a.casefold() == b.casefold()
    ]
    if alike:
        logger.warning(
            "These classes differ only in letter case, and are learnt as two: %s.", abbreviate(alike)
        )
    order = np.argsort(photos.digests, kind="stable")
    a, b = order[:-1], order[1:]
    conflicts = np.flatnonzero(
        (photos.digests[a] == photos.digests[b]) & (photos.labels[a] != photos.labels[b])
    )
    if len(conflicts):
        pairs = [f"{photos.names[a[i]]} = {photos.names[b[i]]}" for i in conflicts]
        logger.warning("The same photo is in two classes, and both labels are learnt: %s.", abbreviate(pairs))


def chosen(known: Photos, classes: inputs.Labels, photos: inputs.Images) -> Bool[np.ndarray, " photo"]:
    """Returns a mask of the support photos that belong to `classes` or are among `photos`.

    A photo is matched by its name or, failing that, by its content.
    """
    unwanted = inputs.class_names(classes)
    if missing := sorted(set(unwanted) - set(known.classes)):
        raise UserError(f"There is no class {missing[0]!r}. The classes are {abbreviate(known.classes)}.")
    found = np.isin(known.class_names, unwanted)
    names = np.array([os.path.normpath(name) for name in known.names])
    sources = inputs.Sources(list(inputs.each_image([photos] if inputs.is_path(photos) else photos)))
    for index, source in enumerate(sources.items):
        name = sources.name(index)
        same = names == os.path.normpath(name)
        if not same.any() and (not inputs.is_path(source) or storage.locate(source).is_file()):
            same = known.digests == np.uint64(digest(read(sources[index], name)))
        if not same.any():
            raise UserError(f"{name} is not a photo of this classifier. Its `photos` lists their names.")
        found |= same
    return found
