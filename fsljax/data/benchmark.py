"""Prepares a data set for a run: splits it by class, checks its images and attaches ground-truth boxes."""

import dataclasses
import logging
import operator
from collections.abc import Mapping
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

_READING_RULES = 2  # The version of the rules by which files are read as classes. Each run stores its own.
_DIGESTS_PER_CLASS = 3  # Stored in order to recognise a class in another folder or under another name.


class Benchmark:
    """The data set of a run. `benchmark[split]` returns a split, whose images are read on first access."""

    def __init__(self, config: DataConfig, stored: Mapping[str, Any] | None = None):
        """Opens the data. A run that resumes passes its `data.json` as `stored`, to read it as before."""
        self._rules = _READING_RULES if stored is None else stored.get("reading_rules", 1)
        layout = dataclasses.replace(
            Layout.of(config), assume_defaults=stored is not None, original_rules=self._rules == 1
        )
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

    def name_of(self, split: str) -> str:
        """Returns how messages and results refer to a split."""
        return self.name if split == WHOLE else f"{self.name}/{split}"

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
            self._read[split] = survey.survey(
                splits[split], skip_unreadable=skip, among=splits.values(), sign=split != "train"
            )
            if split == "val" and self._rules == 1:
                # The run began before near copies were sought, and its validations must stay comparable.
                self._read[split] = self._read[split].ignoring_near_copies()
        return self._read[split]

    def with_boxes(self, split: str) -> ImageSet:
        """Returns a split with its ground-truth boxes, reading them from `boxes.csv` if necessary."""
        if self[split].boxes is None:
            file = storage.locate(self.dataset.path) / BOXES_FILE
            if not storage.exists(file):
                raise UserError(f"True boxes are needed, but there is no {file}.")
            self._read[split] = with_boxes(self[split], file)
        return self[split]

    def split_by_class(self, way: int) -> None:
        """Divides the classes of an unsplit data set into train, val and test.

        A known benchmark gets its published split, unless the config changes the seed or the shares. Any
        other data set gets a seeded random split.
        """
        config, classes = self.config, self.dataset.splits[WHOLE].classes
        split_settings = operator.attrgetter("split_seed", "val_share", "test_share")
        if split_settings(config) == split_settings(DataConfig()) and self.use_published_split():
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
        """Applies the published split to an unsplit copy of a known benchmark. Returns whether it did."""
        if not (self.unsplit and (name := self.dataset.benchmark)):
            return False
        about = published.benchmarks()[name]
        logger.info("%s has the classes of %s: using the split of %s.", self.name, name, about.credit)
        self.use_split(about.splits)
        return True

    def use_split(self, classes: dict[str, list[str]]) -> None:
        """Divides an unsplit data set, given the class names of each split."""
        whole = self._read.get(WHOLE) or self.dataset.splits[WHOLE]
        splits = {name: whole.of_classes(set(part)) for name, part in classes.items()}
        self.dataset = dataclasses.replace(self.dataset, splits=splits)

    def describe(self, *splits: str) -> dict[str, Any]:
        """Returns the description that a run stores as `data.json`. By default it covers every split."""

        def describe_split(images: ImageSet) -> dict[str, Any]:
            content = {"images": len(images), "fingerprint": survey.fingerprint(images)}
            return content | {"classes": list(images.classes), "marks": sample_digests(images)}

        described = {name: describe_split(self[name]) for name in splits or self.dataset.splits}
        return {
            "path": self.dataset.path,
            "synthetic": self.dataset.synthetic,
            "reading_rules": self._rules,
            "splits": described,
        }


def sample_digests(images: ImageSet) -> list[str]:
    """Returns the smallest few image digests of each class, in hexadecimal, as a sample of its content."""
    by_class = np.split(np.asarray(images.digests), np.bincount(images.labels).cumsum()[:-1])
    return [
        f"{digest:016x}" for digests in by_class for digest in np.sort(digests)[:_DIGESTS_PER_CLASS].tolist()
    ]


def seen_classes(images: ImageSet, trained: dict[str, Any]) -> list[str]:
    """Returns the classes of `images` that also occur in a training split.

    `trained` is that split's entry in `Benchmark.describe`. A class matches if it has the same name, or holds
    an image whose digest is among the split's "marks". A name that is only a number does not count, because
    array files number the classes of each split from 0.
    """
    marked = np.isin(
        np.asarray(images.digests), np.array([int(mark, 16) for mark in trained["marks"]], np.uint64)
    )
    named = {name for name in trained["classes"] if not name.isdecimal()}
    return sorted(
        {images.classes[label] for label in images.labels[marked]} | named.intersection(images.classes)
    )
