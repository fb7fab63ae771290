"""`fsljax evaluate`, as a function: data sets or feature files in, results out."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from fsljax.config import DataConfig, EvalConfig, Precision
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark, marks, seen_classes
from fsljax.data.dataset import SPLITS, WHOLE
from fsljax.data.survey import fingerprint, warn_if_shrunk
from fsljax.evaluation import results
from fsljax.evaluation.compare import Outcome, check_protocol, compare
from fsljax.evaluation.method import parse_method
from fsljax.features.bank import bank_features, holds_images_of
from fsljax.features.extract import Extractor, Source
from fsljax.features.files import Features, is_feature_file, load_features
from fsljax.models import Backbone
from fsljax.models.precision import extraction_dtype

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Target:
    """Classes to evaluate on, with the validation and base classes that its methods need."""

    source: Source
    columns: dict[str, Any]  # For its rows of the results.
    base: Source | None = None
    validation: Source | None = None

    def warn_if_seen(self) -> None:
        if count := self.columns.get("seen_in_training"):
            message = "The backbone is trained on %d classes of %s. This is no few-shot result."
            logger.warning(message, count, self.source.name)


@dataclasses.dataclass(frozen=True)
class Opener:
    """Opens data for one backbone."""

    backbone: Backbone | None
    backbone_name: str | None
    trained_on: dict[str, Any]  # From `fsljax.runs.training_splits`.
    reading: Callable[[str], DataConfig] = DataConfig  # How each path is to be read.
    cache: epath.Path | None = None
    base: str | None = None  # The user's choices of a bank and of validation classes.
    val: str | None = None
    stored_bank: Callable[[Backbone], Features | None] = lambda backbone: None  # That of the backbone's run.
    published_split: bool = False  # A benchmark that comes unsplit is split as published, not taken whole.
    precision: Precision = "auto"

    def benchmark(self, path: str) -> Benchmark:
        if self.backbone is None:
            raise UserError(
                f"{path} needs a --backbone, unless it is a feature file: .npz, .plk, .pkl or .hdf5."
            )
        data = Benchmark(self.reading(path))
        if data.unsplit and "train" in self.trained_on:
            stored = {name: self.trained_on[name]["classes"] for name in SPLITS if name in self.trained_on}
            named_alike = set().union(*stored.values()) <= set(data[WHOLE].classes)
            if named_alike and set(marks(data[WHOLE])) & set(self.trained_on["train"]["marks"]):
                logger.info("The backbone was trained on %s: using its run's class split.", path)
                data.use_split(stored)
        if self.published_split:
            data.use_published_split()
        return data

    def extractor(self, data: Benchmark, split: str, boxes: bool = False) -> Extractor:
        assert self.backbone is not None
        images = data.with_boxes(split) if boxes else data[split]
        name = data.name if split == WHOLE else f"{data.name}/{split}"
        return Extractor(self.backbone, images, name, self.cache, self.precision)

    def source(self, path: str, split: str, boxes: bool = False) -> Source:
        """`split` of the data, or all of it if it has no splits."""
        if is_feature_file(path):
            return load_features(path)
        data = self.benchmark(path)
        return self.extractor(data, WHOLE if data.unsplit else split, boxes)

    def bank(self, data: Benchmark | None = None) -> Source | None:
        """The user's choice, or else the run's stored bank, or else the train split of `data`."""
        bank = self._shared_bank
        if data is None or "train" not in data:
            return bank
        dtype = extraction_dtype(self.precision)
        if bank and not self.base and bank.origin.get("precision", "float32") != dtype:
            # The run's bank is made again at the precision that is asked for, if its images are at hand.
            bank = None if bank.origin["data_fingerprint"] == fingerprint(data["train"]) else bank
        return bank or self.extractor(data, "train")

    @functools.cached_property
    def _shared_bank(self) -> Source | None:
        if self.base:
            return self.source(self.base, "train")
        return self.stored_bank(self.backbone) if self.backbone else None

    def target(self, data: str | Benchmark, protocol: EvalConfig) -> Target:
        methods = [parse_method(text) for text in protocol.methods]
        boxes, opened = any(method.views.true_boxes for method in methods), None
        source: Source
        if isinstance(data, str) and is_feature_file(data):
            source = load_features(data)
            known = {"split": WHOLE, "backbone": self.backbone_name or "unknown"} | dict(source.origin)
            kept = ("backbone", "split", "synthetic", "seen_in_training")
            columns = {"data": storage.locate(data).name} | {k: known[k] for k in kept if k in known}
        else:
            opened = self.benchmark(data) if isinstance(data, str) else data
            lone, *others = opened.dataset.splits
            source = self.extractor(opened, split := protocol.split if others else lone, boxes)
            trained = [self.trained_on[name] for name in ("train", "earlier") if name in self.trained_on]
            seen = {name for split in trained for name in seen_classes(source.images, split)}
            columns = {"data": opened.name, "backbone": self.backbone_name, "split": split}
            columns |= {"synthetic": opened.dataset.synthetic, "seen_in_training": len(seen)}
        validation = None
        if any(method.needs.validation for method in methods):
            own = (
                self.extractor(opened, "val", boxes) if not self.val and opened and "val" in opened else None
            )
            validation = self.source(self.val, "val", boxes) if self.val else own
        return Target(
            source, columns, self.bank(opened) if any(m.uses_bank for m in methods) else None, validation
        )


def evaluate_targets(
    targets: Sequence[Target], protocol: EvalConfig
) -> tuple[dict[str, Any], list[list[Outcome]]]:
    """The content of `results.json`, and each target's outcomes."""
    for target in targets:
        methods = check_protocol(target.source, protocol, target.base, target.validation)
    rows, protocols, outcomes = [], [], []
    embedded = functools.cache(bank_features)  # Targets that share a base embed it once.
    for target in targets:
        target.warn_if_seen()
        if isinstance(source := target.source, Extractor) and any(method.needs.views for method in methods):
            warn_if_shrunk(source.images, source.backbone.config.image_size)
        outcomes.append(compare(source, protocol, target.base and embedded(target.base), target.validation))
        name = target.columns["data"]
        if twins := sum(other.columns["data"] == name for other in targets[: len(outcomes) - 1]):
            name += f" ({twins + 1})"
        rows += _with_leaks(
            results.rows(outcomes[-1], protocol, **target.columns | {"data": name}), target, outcomes[-1]
        )
        protocols.append({"data": name} | results.describe_protocol(source, protocol, target.base))
    further = {"further_data": protocols[1:]} if len(protocols) > 1 else {}
    return {"protocol": protocols[0] | further, "results": rows}, outcomes


def _with_leaks(rows: list[results.Row], target: Target, outcomes: Sequence[Outcome]) -> list[results.Row]:
    """A method whose bank or tuning holds the images that it is scored on is not inductive."""
    others = target.base, target.validation
    in_bank, in_tuning = (other and holds_images_of(other, target.source) for other in others)
    for row, outcome in zip(rows, outcomes, strict=True):
        if (in_bank and outcome.method.needs.bank) or (in_tuning and outcome.trials):
            row["transductive"] = True
            what = "validation set" if in_tuning and outcome.trials else "bank"
            message = "%s at %s: its %s holds images of %s itself, so the row is marked transductive."
            logger.warning(message, row["method"], results.shot_name(row["shot"]), what, target.source.name)
    return rows
