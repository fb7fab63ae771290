"""`fsljax evaluate`, as a function: data sets or feature files in, results out."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from fsljax.config import DataConfig, EvalConfig
from fsljax.core import storage
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark, marks, seen_classes
from fsljax.data.dataset import SPLITS, WHOLE
from fsljax.evaluation import results
from fsljax.evaluation.compare import (
    Outcome,
    Source,
    bank_features,
    check_protocol,
    compare,
    warn_about_resolution,
)
from fsljax.evaluation.method import parse_method
from fsljax.features.extract import Extractor
from fsljax.features.files import is_feature_file, load_features
from fsljax.models import Backbone

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Target:
    """Classes to evaluate on, with the validation and base classes of the same set if it has them."""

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
    skip_unreadable: bool = False
    cache: epath.Path | None = None

    def benchmark(self, path: str) -> Benchmark:
        if self.backbone is None:
            raise UserError(
                f"{path} needs a --backbone, unless it is a feature file: .npz, .plk, .pkl or .hdf5."
            )
        data = Benchmark(DataConfig(path, skip_unreadable=self.skip_unreadable))
        if data.unsplit and "train" in self.trained_on:
            stored = {name: self.trained_on[name]["classes"] for name in SPLITS if name in self.trained_on}
            named_alike = set().union(*stored.values()) <= set(data[WHOLE].classes)
            if named_alike and set(marks(data[WHOLE])) & set(self.trained_on["train"]["marks"]):
                logger.info("The backbone was trained on %s: using its run's class split.", path)
                data.use_split(stored)
        return data

    def extractor(self, data: Benchmark, split: str, boxes: bool = False) -> Extractor:
        assert self.backbone is not None
        images = data.with_boxes(split) if boxes else data[split]
        return Extractor(
            self.backbone, images, data.name if split == WHOLE else f"{data.name}/{split}", self.cache
        )

    def source(self, path: str, split: str, boxes: bool = False) -> Source:
        """`split` of the data, or all of it if it has no splits."""
        if is_feature_file(path):
            return load_features(path)
        data = self.benchmark(path)
        return self.extractor(data, WHOLE if data.unsplit else split, boxes)

    def target(self, data: str | Benchmark, protocol: EvalConfig, own_base: bool = True) -> Target:
        if isinstance(data, str) and is_feature_file(data):
            features = load_features(data)
            known = {"split": WHOLE, "backbone": self.backbone_name or "unknown"} | dict(features.origin)
            kept: dict[str, Any] = {
                name: known[name]
                for name in ("backbone", "split", "synthetic", "seen_in_training")
                if name in known
            }
            return Target(features, {"data": storage.locate(data).name, **kept})

        data = self.benchmark(data) if isinstance(data, str) else data
        methods = [parse_method(text) for text in protocol.methods]
        split = WHOLE if data.unsplit else protocol.split
        boxes = any(method.views.name == "box" for method in methods)
        tunes = any(method.transform.name == "auto" for method in methods)
        banks = own_base and any(method.uses_bank for method in methods)
        source = self.extractor(data, split, boxes)
        trained = [self.trained_on[name] for name in ("train", "earlier") if name in self.trained_on]
        seen = sorted({name for split in trained for name in seen_classes(source.images, split)})
        columns = {"data": data.name, "backbone": self.backbone_name, "split": split}
        return Target(
            source,
            columns | {"synthetic": data.dataset.synthetic, "seen_in_training": len(seen)},
            self.extractor(data, "train") if banks and "train" in data else None,
            self.extractor(data, "val", boxes) if tunes and "val" in data else None,
        )


def evaluate_targets(
    targets: Sequence[Target], protocol: EvalConfig
) -> tuple[dict[str, Any], list[list[Outcome]]]:
    """The content of `results.json`, and each target's outcomes."""
    for target in targets:
        check_protocol(target.source, protocol, target.base, target.validation)
    rows, protocols, outcomes = [], [], []
    banks: dict[int, Source] = {}  # Targets that share a base embed it once.
    for target in targets:
        target.warn_if_seen()
        warn_about_resolution(target.source, protocol.methods)
        if target.base and id(target.base) not in banks:
            banks[id(target.base)] = bank_features(target.base)
        outcomes.append(compare(target.source, protocol, banks.get(id(target.base)), target.validation))
        name = target.columns["data"]
        if twins := sum(other.columns["data"] == name for other in targets[: len(outcomes) - 1]):
            name += f" ({twins + 1})"
        rows += _with_leaks(
            results.rows(outcomes[-1], protocol, **target.columns | {"data": name}), target, outcomes[-1]
        )
        protocols.append({"data": name} | results.describe_protocol(target.source, protocol, target.base))
    further = {"further_data": protocols[1:]} if len(protocols) > 1 else {}
    return {"protocol": protocols[0] | further, "results": rows}, outcomes


def _with_leaks(rows: list[results.Row], target: Target, outcomes: Sequence[Outcome]) -> list[results.Row]:
    """A method whose bank or tuning holds the images that it is scored on is not inductive."""
    in_bank, in_tuning = (_overlap(target.source, other) for other in (target.base, target.validation))
    for row, outcome in zip(rows, outcomes, strict=True):
        if (in_bank and outcome.method.transform.part.needs_bank) or (in_tuning and outcome.trials):
            row["transductive"] = True
            logger.warning(
                "%s at %d-shot: its %s holds images of %s itself, so the row is marked transductive.",
                *(
                    row["method"],
                    row["shot"],
                    "validation set" if outcome.trials else "bank",
                    target.source.name,
                ),
            )
    return rows


def _overlap(source: Source, other: Source | None) -> bool:
    if isinstance(source, Extractor) and isinstance(other, Extractor):
        # Published benchmarks have a few duplicates across their splits.
        return bool(
            np.isin(np.asarray(source.images.digests), np.asarray(other.images.digests)).mean() > 0.01
        )
    return other is not None and results.data_fingerprint(source) == results.data_fingerprint(other)
