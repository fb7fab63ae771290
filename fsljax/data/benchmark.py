"""A data set as a run uses it: split by class, surveyed, and with true boxes where those are wanted."""

import dataclasses
import logging
import operator
from typing import Any

import numpy as np

from fsljax.config import DataConfig
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data import published, survey
from fsljax.data.boxes import BOXES_FILE, with_boxes
from fsljax.data.dataset import WHOLE, ImageSet
from fsljax.data.layout import Layout
from fsljax.data.sources import open_dataset
from fsljax.data.split import shared_classes, split_classes

logger = logging.getLogger(__name__)

_MARKS = 3  # Digests kept of each class, to recognise it in another folder or under another name.


class Benchmark:
    """Splits are read only when they are first asked for."""

    def __init__(self, config: DataConfig, resuming: bool = False):
        layout = dataclasses.replace(Layout.of(config), settled=resuming)
        self.config, self.dataset = config, open_dataset(config.path, layout)
        self._read: dict[str, ImageSet] = {}
        for fault in shared_classes(self.dataset):
            logger.warning("%s: %s", config.path, fault)
        if (name := self.dataset.benchmark) and (self.unsplit or len(self.dataset.splits) == 3):
            count, wanted = sum(map(len, self.dataset.splits.values())), published.benchmarks()[name].images
            if count != wanted:
                message = "%s has %d images and %s has %d, so results cannot be set against published ones."
                logger.warning(message, self.name, count, name, wanted)

    @property
    def name(self) -> str:
        return self.dataset.path.rstrip("/").rpartition("/")[2]

    @property
    def unsplit(self) -> bool:
        return WHOLE in self.dataset.splits

    def __contains__(self, split: str) -> bool:
        return split in self.dataset.splits

    def __getitem__(self, split: str) -> ImageSet:
        if split not in self:
            raise UserError(
                f"{self.config.path} has no {split} split, only: {', '.join(self.dataset.splits)}."
            )
        if split not in self._read:
            splits, skip = self.dataset.splits, self.config.skip_unreadable
            self._read[split] = survey.survey(splits[split], skip_unreadable=skip, among=splits.values())
        return self._read[split]

    def with_boxes(self, split: str) -> ImageSet:
        if self[split].boxes is None:
            file = storage.locate(self.dataset.path) / BOXES_FILE
            if not storage.exists(file):
                raise UserError(f"True boxes are needed, but there is no {file}.")
            self._read[split] = with_boxes(self[split], file)
        return self[split]

    def split_by_class(self, way: int) -> None:
        """As published if this is a known benchmark, unless the config asks for a split of its own."""
        config, classes = self.config, self.dataset.splits[WHOLE].classes
        drawn = operator.attrgetter("split_seed", "val_share", "test_share")
        if drawn(config) == drawn(DataConfig()) and self.use_published_split():
            return
        if name := self.dataset.benchmark:
            logger.warning(
                "%s has the classes of %s, but this split is not the published one.", self.name, name
            )
        parts = split_classes(
            classes, config.val_share, config.test_share, way, config.split_seed, config.path
        )
        self.use_split(parts)
        logger.info("%s has no splits, so its classes are split with seed %d:", self.name, config.split_seed)
        for name, part in parts.items():
            logger.info("  %s (%d): %s", name, len(part), ", ".join(part))

    def use_published_split(self) -> bool:
        """Whether the set was unsplit, and has the classes of a benchmark."""
        if not (self.unsplit and (name := self.dataset.benchmark)):
            return False
        about = published.benchmarks()[name]
        logger.info("%s has the classes of %s: using the split of %s.", self.name, name, about.credit)
        self.use_split(about.splits)
        return True

    def use_split(self, classes: dict[str, list[str]]) -> None:
        whole = self._read.get(WHOLE) or self.dataset.splits[WHOLE]
        splits = {name: whole.of_classes(set(part)) for name, part in classes.items()}
        self.dataset = dataclasses.replace(self.dataset, splits=splits)

    def describe(self, *splits: str) -> dict[str, Any]:
        """What a run stores as `data.json`."""

        def one(images: ImageSet) -> dict[str, Any]:
            content = {"images": len(images), "fingerprint": survey.fingerprint(images)}
            return content | {"classes": list(images.classes), "marks": marks(images)}

        described = {name: one(self[name]) for name in splits or self.dataset.splits}
        return {"path": self.dataset.path, "synthetic": self.dataset.synthetic, "splits": described}


def marks(images: ImageSet) -> list[str]:
    by_class = np.split(np.asarray(images.digests), np.bincount(images.labels).cumsum()[:-1])
    return [f"{digest:016x}" for digests in by_class for digest in np.sort(digests)[:_MARKS].tolist()]


def seen_classes(images: ImageSet, trained: dict[str, Any]) -> list[str]:
    """The classes that share a name or a marked image with the split that `trained` describes.

    A bare number is no evidence, since arrays number the classes of each split from 0.
    """
    marked = np.isin(
        np.asarray(images.digests), np.array([int(mark, 16) for mark in trained["marks"]], np.uint64)
    )
    named = {name for name in trained["classes"] if not name.isdecimal()}
    return sorted(
        {images.classes[label] for label in images.labels[marked]} | named.intersection(images.classes)
    )
