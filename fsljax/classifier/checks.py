"""Checks a classifier's arguments, and converts them to the form that it works with."""

import itertools
import logging
import os
import re
from typing import Any

import numpy as np
from jaxtyping import Bool

from fsljax.classifier import inputs
from fsljax.classifier.calibration import REFUSALS, least_photos
from fsljax.classifier.fit import Fit
from fsljax.classifier.photos import Photos
from fsljax.core import settings, storage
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


def threshold(value: float | str | None) -> float | str | None:
    """Parses a threshold into None for off, a probability, "auto", or a rate such as "auto:10%"."""
    text = str(value).strip().lower()
    if text in ("none", "off"):
        return None
    if text == "auto":
        return "auto"
    if rate := re.fullmatch(r"auto *: *(\d*\.?\d+) *(%?)", text):
        percent = float(rate[1]) * (1 if rate[2] else 100)
        if 0 < percent < 100:
            return f"auto:{percent:.6g}%"
    try:
        return float(settings.convert("threshold", text, settings.Share))
    except UserError:
        raise UserError(
            f"The threshold must be a number from 0 to 1, off, auto or a rate like auto:10%, not {value!r}."
        ) from None


def can_answer(fit: Fit, threshold: float | str | None) -> None:
    """Raises UserError if the support has too few photos or classes to predict with this threshold."""
    if isinstance(threshold, str):
        fit.least_familiarity(threshold)  # With too few photos this raises, before any query is embedded.
    elif len(fit.photos.classes) < 2:
        raise UserError(
            f"{fit.photos.classes[0]} is the only class. Add another. Or, to tell it from everything else, "
            f"give {least_photos(REFUSALS)} photos of it or more (there are {len(fit.photos)}) and "
            "--threshold auto."
        )


def warn_of_few_queries(fit: Fit, count: int) -> None:
    if fit.learner.needs.queries and count < len(fit.photos.classes):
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


def chosen(known: Photos, classes: Any, photos: Any) -> Bool[np.ndarray, " photo"]:
    """Returns a mask of the support photos that belong to `classes` or are among `photos`.

    A photo is matched by its name or, failing that, by its content.
    """
    classes = [str(name) for name in np.atleast_1d(list(classes) if isinstance(classes, set) else classes)]
    if missing := [name for name in classes if name not in known.classes]:
        raise UserError(f"There is no class {missing[0]!r}. The classes are {abbreviate(known.classes)}.")
    found = np.isin(known.class_names, classes)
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
