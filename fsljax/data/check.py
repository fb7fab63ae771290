"""Summarises a data set and reports its problems, for `fsljax data check`."""

import contextlib
import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from fsljax.core.columns import plain_table
from fsljax.core.errors import OutOfMemory, StorageError, UserError
from fsljax.core.storage import exists, locate
from fsljax.core.text import abbreviate
from fsljax.data import copies
from fsljax.data.boxes import BOXES_FILE, with_boxes
from fsljax.data.dataset import Dataset, ImageSet
from fsljax.data.layout import Layout
from fsljax.data.pixels.scale import Scale
from fsljax.data.sources import open_dataset
from fsljax.data.split import shared_classes
from fsljax.data.survey import fingerprint, read_all, warn_if_shrunk

logger = logging.getLogger(__name__)

# A data set gets a warning if it is too small for this protocol, which is usual in the benchmarks.
WAY, SHOT, QUERIES, IMAGE_SIZE = 5, 5, 15, 84
# The fraction of a split's images that may also be in another split before that is an error. It is not zero
# because CIFAR-FS itself has 10 such images in a split of 9,600.
TOLERATED = 0.002


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of `check`. Its `str` is the text that the command prints."""

    dataset: Dataset  # Holds only the readable images. Its layout is empty if it could not be opened.
    errors: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        lines = [f"{_count(len(self.errors), 'error')}, {_count(len(self.warnings), 'warning')}."]
        problems = [f"Warning: {text}" for text in self.warnings] + [f"Error: {text}" for text in self.errors]
        return _printable("\n".join([describe(self.dataset), "", *problems, *lines]))

    def findings(self) -> dict[str, Any]:
        """Returns the report as the dict that `--json` writes."""
        dataset = self.dataset
        counts = {split: np.bincount(images.labels).tolist() for split, images in dataset.splits.items()}
        return {
            "path": dataset.path,
            "layout": dataset.layout,
            "benchmark": dataset.benchmark,
            "synthetic": dataset.synthetic,
            "splits": {s: dict(zip(dataset.splits[s].classes, counts[s], strict=True)) for s in counts},
            "fingerprints": {split: fingerprint(images) for split, images in dataset.splits.items()},
            "scale": _scale(dataset),
            "blank": [name for images in dataset.splits.values() for name in _blank_names(images)],
            "warnings": self.warnings,
            "errors": self.errors,
        }


def check(data: str, layout: Layout | None = None) -> Report:
    """Opens a data set and collects its errors and warnings.

    Every image is decoded, even if the source has an index of sizes and digests.
    """
    errors, splits, signatures = [], {}, {}
    with _collect_warnings() as warnings:
        try:
            dataset = open_dataset(data, layout)
        except (StorageError, OutOfMemory):  # These are no findings about the data set.
            raise
        except UserError as error:
            return Report(Dataset(data, "", {}), [str(error)], warnings)
        boxes = locate(dataset.path) / BOXES_FILE
        for split, listed in dataset.splits.items():
            result = read_all(listed, among=dataset.splits.values(), sign=True)
            images, faults = result.images, result.faults
            errors += faults
            if not len(images):
                continue
            if listed.digests is not None and not faults:  # A pack keeps its source's fingerprint.
                images = dataclasses.replace(listed, scale=images.scale, blank=images.blank)
            if images.boxes is None and exists(boxes):
                try:
                    images = with_boxes(images, boxes)
                except UserError as error:
                    errors.append(str(error))
            assert result.signatures is not None  # They are missing only if the images are cached.
            signatures[split] = result.signatures
            groups = copies.group_copies(result.signatures, images.digests)
            splits[split] = dataclasses.replace(images, given_groups=groups)
            _warn_if_small(images, split)
            _warn_of_copies(splits[split], split)
        if splits and not dataset.synthetic:
            warn_if_shrunk(
                min(splits.values(), key=lambda images: np.median(_short_sides(images))), IMAGE_SIZE
            )
        errors += shared_classes(dataset)
        for first, second in itertools.combinations(splits, 2):
            near = copies.CopyIndex(signatures[first]).find(signatures[second])
            errors += _leaks(splits[first], splits[second], near, f"{first} and {second}")
    return Report(dataclasses.replace(dataset, splits=splits), list(dict.fromkeys(errors)), warnings)


def describe(dataset: Dataset) -> str:
    """Formats a surveyed data set as text, with a table that has a row for each split."""
    header = "split", "classes", "images", "a class", "short side, px", "boxes", "fingerprint"
    rows = []
    for split, images in dataset.splits.items():
        boxes = 0 if images.boxes is None else int((~np.isnan(images.boxes[:, 0])).sum())
        counts = f"{len(images.classes):,}", f"{len(images):,}", _format_range(np.bincount(images.labels))
        rows.append((split, *counts, _format_range(_short_sides(images)), f"{boxes:,}", fingerprint(images)))
    classes = [
        f"Classes of {split}: {abbreviate(images.classes)}" for split, images in dataset.splits.items()
    ]
    frames = [
        f"{kind} frames: {low:g} is black and {top:g} is white"
        for kind, (low, top) in _scale(dataset).items()
    ]
    title = f"{dataset.path}: {dataset.layout}{' (synthetic)' if dataset.synthetic else ''}"
    if dataset.benchmark:
        title += f", with the classes of {dataset.benchmark}"
    return _printable("\n".join([title, "", plain_table(header, rows), "", *classes, *frames]))


def _scale(dataset: Dataset) -> Scale:
    return {kind: ends for images in dataset.splits.values() for kind, ends in (images.scale or {}).items()}


def _blank_names(images: ImageSet) -> list[str]:
    return [] if images.blank is None else list(itertools.compress(images.names, images.blank))


def _warn_if_small(images: ImageSet, split: str) -> None:
    if len(images.classes) < WAY:
        logger.warning("%s has too few classes (%d) for %d-way episodes.", split, len(images.classes), WAY)
    counts = zip(images.classes, np.bincount(images.labels), strict=True)
    if small := [f"{name} ({count})" for name, count in counts if count < SHOT + QUERIES]:
        episode = f"{SHOT}-shot episodes with {QUERIES} queries"
        logger.warning(
            "In %s, some classes have too few images for %s: %s.", split, episode, abbreviate(small)
        )


def _warn_of_copies(images: ImageSet, split: str) -> None:
    members = defaultdict(list)
    for index, group in enumerate(images.groups.tolist()):
        members[group].append(index)
    repeated = [indices for indices in members.values() if len(indices) > 1]
    for where, classes_differ in (("within a class", False), ("under different classes", True)):
        chosen = [group for group in repeated if (len(set(images.labels[group])) > 1) == classes_differ]
        names = [_as_copies([(images, index) for index in group[:3]]) for group in chosen]
        if names:
            logger.warning(
                "%s repeats %s %s: %s.", split, _count(len(names), "image"), where, abbreviate(names, 3)
            )


def _leaks(first: ImageSet, second: ImageSet, near: Int[np.ndarray, " image"], both: str) -> Iterator[str]:
    """Yields an error if two splits share more images than is tolerated, and only warns of fewer.

    `near` has, for each image of `second`, the index of a near copy in `first`, or else -1.
    """
    ours, theirs = _first_by_digest(first), _first_by_digest(second)
    identical = {theirs[digest]: index for digest, index in ours.items() if digest in theirs}
    similar = {index: int(near[index]) for index in theirs.values() if near[index] >= 0}
    matches = sorted((original, copy) for copy, original in (similar | identical).items())
    pairs = [_as_copies([(first, original), (second, copy)]) for original, copy in matches]
    if pairs:
        message = f"{both} share {_count(len(pairs), 'image')}: {abbreviate(pairs, 3)}."
        if len(pairs) > TOLERATED * min(len(first), len(second)):
            yield f"{message} Keep each in one split."
        else:
            logger.warning("%s", message)


def _as_copies(places: Sequence[tuple[ImageSet, int]]) -> str:
    """Joins the names of images with "=" if their files are identical, or with "~" for near copies."""
    identical = len({np.asarray(images.digests)[index] for images, index in places}) == 1
    return (" = " if identical else " ~ ").join(images.names[index] for images, index in places)


def _first_by_digest(images: ImageSet) -> dict[int, int]:
    digests, indices = np.unique(np.asarray(images.digests), return_index=True)
    return dict(zip(digests.tolist(), indices.tolist(), strict=True))


def _short_sides(images: ImageSet) -> np.ndarray:
    return np.asarray(images.sizes).min(axis=1)


def _format_range(values: np.ndarray) -> str:
    low, high = values.min(), values.max()
    return f"{low}" if low == high else f"{low} to {high}, median {np.median(values):.0f}"


def _printable(text: str) -> str:
    """Escapes file names that are not UTF-8, which a zip file made on Windows can unpack to."""
    return text.encode(errors="backslashreplace").decode()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def _collect_warnings() -> Iterator[list[str]]:
    """Collects the warnings of `fsljax.data` in a list for the report, instead of logging them."""
    messages: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    package, handler = logging.getLogger("fsljax.data"), Collector(logging.WARNING)
    propagated, package.propagate = package.propagate, False
    package.addHandler(handler)
    try:
        yield messages
    finally:
        package.removeHandler(handler)
        package.propagate = propagated
