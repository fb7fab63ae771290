"""Opens feature files and data sets as sources of features."""

import logging
from collections.abc import Mapping
from typing import Any

from fsljax.config import DataConfig, Precision
from fsljax.core.errors import UserError
from fsljax.data.benchmark import Benchmark, sample_digests
from fsljax.data.dataset import SPLITS, WHOLE
from fsljax.features.extract import Extractor
from fsljax.features.files import is_feature_file, load_features
from fsljax.features.source import FeatureSource
from fsljax.models import Backbone

logger = logging.getLogger(__name__)

TrainingSplits = Mapping[str, Any]  # The result of `fsljax.runs.training_splits`.
UNKNOWN_TRAINING: TrainingSplits = {}


def open_source(
    data: DataConfig,
    split: str,
    backbone: Backbone | None,
    *,
    trained_on: TrainingSplits = UNKNOWN_TRAINING,
    published_split: bool = False,
    boxes: bool = False,
    precision: Precision = "auto",
) -> FeatureSource:
    """Opens a feature file, or one split of a data set. Data without splits is taken whole."""
    if is_feature_file(data.path):
        return load_features(data.path)
    backbone = required(backbone, data.path)
    opened = open_benchmark(data, trained_on, published_split)
    split = WHOLE if opened.unsplit else split
    images = opened.with_boxes(split) if boxes else opened[split]
    return Extractor(backbone, images, opened.name_of(split), precision=precision)


def required(backbone: Backbone | None, path: str) -> Backbone:
    """Returns the backbone that is to embed the images at `path`, or raises `UserError` if there is none."""
    if backbone is None:
        raise UserError(
            f"{path} needs a --backbone, unless it is a feature file: .npz, .pt, .pth, .plk, .pkl, .hdf5, or "
            "Parquet with a column of features and no images."
        )
    return backbone


def open_benchmark(
    config: DataConfig, trained_on: TrainingSplits = UNKNOWN_TRAINING, published_split: bool = False
) -> Benchmark:
    """Opens a data set. Unsplit data that the backbone was trained on gets that run's split.

    With `published_split`, an unsplit benchmark is otherwise split as published, and not used whole.
    """
    data = Benchmark(config)
    if data.unsplit and "train" in trained_on:
        stored = {name: trained_on[name]["classes"] for name in SPLITS if name in trained_on}
        named_alike = set().union(*stored.values()) <= set(data[WHOLE].classes)
        if named_alike and set(sample_digests(data[WHOLE])) & set(trained_on["train"]["marks"]):
            logger.info("The backbone was trained on %s: using its run's class split.", config.path)
            data.use_split(stored)
    if published_split:
        data.use_published_split()
    return data
