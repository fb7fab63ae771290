"""The work of `fsljax evaluate`: opens data sets or feature files, and evaluates methods on them."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from fsljax.config import DataConfig, EvalConfig, Precision
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark, sample_digests, seen_classes
from fsljax.data.dataset import SPLITS, WHOLE
from fsljax.data.survey import fingerprint, warn_if_shrunk
from fsljax.evaluation import results
from fsljax.evaluation.compare import Outcome, check_protocol, compare
from fsljax.features.bank import bank_features, holds_images_of
from fsljax.features.extract import Extractor, Source
from fsljax.features.files import Features, is_feature_file, load_features
from fsljax.features.method import parse_method
from fsljax.models import Backbone

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Target:
    """The classes to evaluate on, with the validation and base classes that the methods need."""

    source: Source
    columns: dict[str, Any]  # Entries that are added to each of this target's rows in the results.
    base: Source | None = None
    validation: Source | None = None

    def warn_if_seen(self) -> None:
        """Logs a warning if the backbone was trained on any of these classes."""
        if count := self.columns.get("seen_in_training"):
            message = "The backbone is trained on %d classes of %s. This is no few-shot result."
            logger.warning(message, count, self.source.name)


@dataclasses.dataclass(frozen=True)
class Opener:
    """Opens data sets and feature files as sources of features, for one backbone."""

    backbone: Backbone | None
    backbone_name: str | None
    trained_on: dict[str, Any]  # The result of `fsljax.runs.training_splits`.
    reading: Callable[[str], DataConfig] = DataConfig  # How each path is to be read.
    cache: epath.Path | None = None
    base: str | None = None  # The path of the bank, if the user chose one.
    val: str | None = None  # The path of the validation classes, if the user chose them.
    # Loads the bank that the backbone's run stored.
    stored_bank: Callable[[Backbone], Features | None] = lambda backbone: None
    published_split: bool = False  # Splits an unsplit benchmark as published, instead of using it whole.
    precision: Precision = "auto"

    def benchmark(self, path: str) -> Benchmark:
        """Opens the images at `path`. Unsplit data that the backbone was trained on gets that run's split."""
        if self.backbone is None:
            raise UserError(
                f"{path} needs a --backbone, unless it is a feature file: .npz, .plk, .pkl or .hdf5."
            )
        data = Benchmark(self.reading(path))
        if data.unsplit and "train" in self.trained_on:
            stored = {name: self.trained_on[name]["classes"] for name in SPLITS if name in self.trained_on}
            named_alike = set().union(*stored.values()) <= set(data[WHOLE].classes)
            if named_alike and set(sample_digests(data[WHOLE])) & set(self.trained_on["train"]["marks"]):
                logger.info("The backbone was trained on %s: using its run's class split.", path)
                data.use_split(stored)
        if self.published_split:
            data.use_published_split()
        return data

    def extractor(self, data: Benchmark, split: str, boxes: bool = False) -> Extractor:
        assert self.backbone is not None
        images = data.with_boxes(split) if boxes else data[split]
        return Extractor(self.backbone, images, data.name_of(split), self.cache, self.precision)

    def source(self, path: str, split: str, boxes: bool = False) -> Source:
        """Opens a feature file, or the given split of a data set. Data without splits is taken whole."""
        if is_feature_file(path):
            return load_features(path)
        data = self.benchmark(path)
        return self.extractor(data, WHOLE if data.unsplit else split, boxes)

    def bank(self, data: Benchmark | None = None) -> Source | None:
        """Returns the user's chosen bank, or else the run's stored bank, or else `data`'s train split."""
        bank = self._shared_bank
        if data is None or "train" not in data:
            return bank
        if bank and not self.base and self.precision not in ("auto", bank.origin.get("precision", "float32")):
            # The run's bank is made again at the precision that is asked for, if its images are at hand.
            same_images = bank.origin["data_fingerprint"] == fingerprint(data["train"])
            bank = None if same_images else bank
        return bank or self.extractor(data, "train")

    @functools.cached_property
    def _shared_bank(self) -> Source | None:
        if self.base:
            return self.source(self.base, "train")
        return self.stored_bank(self.backbone) if self.backbone else None

    def target(self, data: str | Benchmark, protocol: EvalConfig) -> Target:
        """Opens `data` for evaluation, with the base and validation classes that the methods need."""
        methods = [parse_method(text) for text in protocol.methods]
        boxes = any(method.views.true_boxes for method in methods)
        opened = None
        source: Source
        if isinstance(data, str) and is_feature_file(data):
            source = load_features(data)
            known = {"split": WHOLE, "backbone": self.backbone_name or "unknown"} | dict(source.origin)
            kept = ("backbone", "split", "synthetic", "seen_in_training")
            columns = {"data": storage.locate(data).name} | {k: known[k] for k in kept if k in known}
        else:
            opened = self.benchmark(data) if isinstance(data, str) else data
            first_split, *other_splits = opened.dataset.splits
            split = protocol.split if other_splits else first_split
            source = self.extractor(opened, split, boxes)
            trained = [self.trained_on[name] for name in ("train", "earlier") if name in self.trained_on]
            seen = {name for record in trained for name in seen_classes(source.images, record)}
            columns = {"data": opened.name, "backbone": self.backbone_name, "split": split}
            columns |= {"synthetic": opened.dataset.synthetic, "seen_in_training": len(seen)}
        validation = None
        if any(method.needs.validation for method in methods):
            if self.val:
                validation = self.source(self.val, "val", boxes)
            elif opened and "val" in opened:
                validation = self.extractor(opened, "val", boxes)
        base = self.bank(opened) if any(method.uses_bank for method in methods) else None
        return Target(source=source, columns=columns, base=base, validation=validation)


def evaluate_targets(
    targets: Sequence[Target], protocol: EvalConfig
) -> tuple[dict[str, Any], list[list[Outcome]]]:
    """Evaluates the protocol on each target. Returns the content of `results.json`, and their outcomes."""
    for target in targets:
        methods = check_protocol(target.source, protocol, target.base, target.validation)
    rows, protocols, outcomes = [], [], []
    embedded = functools.cache(bank_features)  # Targets that share a base embed it once.
    for index, target in enumerate(targets):
        target.warn_if_seen()
        source = target.source
        if isinstance(source, Extractor) and any(method.needs.views for method in methods):
            warn_if_shrunk(source.images, source.backbone.config.image_size)
        outcomes.append(compare(source, protocol, target.base and embedded(target.base), target.validation))
        name = target.columns["data"]
        namesakes = sum(other.columns["data"] == name for other in targets[:index])
        if namesakes:
            name += f" ({namesakes + 1})"
        target_rows = results.rows(outcomes[-1], protocol, **target.columns | {"data": name})
        rows += _mark_leaks(target_rows, target, outcomes[-1])
        protocols.append({"data": name} | results.describe_protocol(source, protocol, target.base))
    further = {"further_data": protocols[1:]} if len(protocols) > 1 else {}
    return {"protocol": protocols[0] | further, "results": rows}, outcomes


def _mark_leaks(
    rows: list[results.ResultRow], target: Target, outcomes: Sequence[Outcome]
) -> list[results.ResultRow]:
    """Marks a row as transductive if its method's bank or validation set holds the evaluated images."""
    in_bank = target.base and holds_images_of(target.base, target.source)
    in_tuning = target.validation and holds_images_of(target.validation, target.source)
    for row, outcome in zip(rows, outcomes, strict=True):
        if (in_bank and outcome.method.needs.bank) or (in_tuning and outcome.trials):
            row["transductive"] = True
            what = "validation set" if in_tuning and outcome.trials else "bank"
            message = "%s at %s: its %s holds images of %s itself, so the row is marked transductive."
            logger.warning(message, row["method"], results.shot_name(row["shot"]), what, target.source.name)
    return rows
