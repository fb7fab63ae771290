"""Gathers the classes to evaluate on, with the base and validation classes that the methods need."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from etils import epath

from fsljax.config import Precision
from fsljax.core import storage
from fsljax.data.benchmark import Benchmark, seen_classes
from fsljax.data.dataset import WHOLE
from fsljax.data.survey import fingerprint
from fsljax.features import Features, load_features
from fsljax.features.extract import Extractor
from fsljax.features.method import Method
from fsljax.features.opening import UNKNOWN_TRAINING, TrainingSplits
from fsljax.features.source import FeatureSource
from fsljax.models import Backbone

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=FeatureSource, covariant=True)


@dataclasses.dataclass(frozen=True)
class EvalSet(Generic[S]):
    """The classes to evaluate on, with the base and validation classes that the methods need."""

    source: S
    base: FeatureSource | None = None  # Supplies the bank of base features.
    validation: FeatureSource | None = None  # The classes that a method such as `auto` is tuned on.
    # Entries that are added to each of this set's rows in the results.
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)

    def warn_if_seen(self) -> None:
        """Logs a warning if the backbone was trained on any of these classes."""
        if count := self.columns.get("seen_in_training"):
            message = "The backbone is trained on %d classes of %s. This is no few-shot result."
            logger.warning(message, count, self.source.name)


def set_of_features(
    path: str,
    *,
    backbone_name: str | None = None,
    base: FeatureSource | None = None,
    validation: FeatureSource | None = None,
) -> EvalSet[Features]:
    """Opens a feature file for evaluation."""
    source = load_features(path)
    known = {"split": WHOLE, "backbone": backbone_name or "unknown"} | dict(source.origin)
    kept = "backbone", "split", "synthetic", "seen_in_training"
    columns = {"data": storage.locate(path).name} | {key: known[key] for key in kept if key in known}
    return EvalSet(source, base=base, validation=validation, columns=columns)


def set_of_images(
    data: Benchmark,
    split: str,
    backbone: Backbone,
    methods: Sequence[Method],
    *,
    backbone_name: str | None = None,
    trained_on: TrainingSplits = UNKNOWN_TRAINING,
    base: FeatureSource | None = None,
    run_bank: Features | None = None,
    validation: FeatureSource | None = None,
    cache: epath.Path | None = None,
    precision: Precision = "auto",
) -> EvalSet[Extractor]:
    """Prepares one split of a data set for evaluation. Data with a single split is taken whole.

    The bank is the user's `base`, or else the `run_bank` that the backbone's run stored, or else the data's
    train split. The validation classes are the user's `validation`, or else the data's val split.
    """

    def extractor(split: str, boxes: bool) -> Extractor:
        images = data.with_boxes(split) if boxes else data[split]
        return Extractor(backbone, images, data.name_of(split), cache, precision)

    first_split, *other_splits = data.dataset.splits
    split = split if other_splits else first_split
    boxes = any(method.views.true_boxes for method in methods)
    source = extractor(split, boxes)
    if validation is None and "val" in data and any(method.needs.validation for method in methods):
        validation = extractor("val", boxes)
    if base is None and any(method.uses_bank for method in methods):
        remake = "train" in data and (run_bank is None or _at_another_precision(run_bank, data, precision))
        base = extractor("train", boxes=False) if remake else run_bank
    trained = [trained_on[name] for name in ("train", "earlier") if name in trained_on]
    seen = {name for record in trained for name in seen_classes(source.images, record)}
    columns: dict[str, Any] = {"data": data.name, "backbone": backbone_name, "split": split}
    columns |= {"synthetic": data.dataset.synthetic, "seen_in_training": len(seen)}
    return EvalSet(source, base=base, validation=validation, columns=columns)


def _at_another_precision(bank: Features, data: Benchmark, precision: Precision) -> bool:
    """Returns whether `bank` holds the data's train split, but not at the precision that is asked for."""
    if precision in ("auto", bank.origin.get("precision", "float32")):
        return False
    return bank.origin["data_fingerprint"] == fingerprint(data["train"])
