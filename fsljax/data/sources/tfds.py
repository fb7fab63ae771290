"""Reads TensorFlow Datasets that are prepared as ArrayRecord, without TensorFlow and without downloads."""

import dataclasses
import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.storage import exists, locate
from fsljax.data.dataset import SPLITS, WHOLE, Dataset, ImageSet
from fsljax.data.naming import by_split, kept_apart
from fsljax.data.sources.shards import Shards, array_record


def read_named(name: str) -> Dataset:
    """Reads a prepared data set by its path, or by its name under TFDS_DATA_DIR or ~/tensorflow_datasets."""
    if name.startswith(("/", ".", "~")) or "://" in name:
        if dataset := read(locate(name)):
            return dataset
        raise UserError(f"{name} is not a prepared TFDS data set: give the folder with dataset_info.json.")
    tfds = _import_tfds()
    try:
        # `tfds.builder` and `tfds.data_source` may go online. This only looks at the disk.
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=os.getenv("TFDS_DATA_DIR"))
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UserError(
            f"Found no prepared TFDS data set {name!r}. Set TFDS_DATA_DIR to the folder that holds it, "
            f"or prepare it where TensorFlow is installed: {_prepare(name)}"
        ) from error
    return _read_builder(builder, f"tfds:{name}")


def read(root: epath.Path) -> Dataset | None:
    """Reads the prepared data set in `root`. Returns None if the folder does not hold one."""
    if not (exists(root / "dataset_info.json") and exists(root / "features.json")):
        return None
    return _read_builder(_import_tfds().builder_from_directory(root), str(root))


def _read_builder(builder: Any, path: str) -> Dataset:
    info, kinds = builder.info, _import_tfds().features
    if "array_record" not in [form.value for form in info.available_file_formats()]:
        raise UserError(f"{path} is not stored as ArrayRecord. Prepare it again: {_prepare(info.name)}")
    image = _feature(info, "image", kinds.Image)
    label = _feature(info, "label", kinds.ClassLabel)
    # Splits with the usual names are preferred, because Omniglot's other splits only repeat their images.
    stored = by_split({name: name for name in info.splits}, builder.data_path) or {n: n for n in info.splits}
    records = _TfdsImages(_shards(builder, stored.values()), image)

    counts = [info.splits[name].num_examples for name in stored.values()]
    names = [f"{name}/{i:08d}" for name, n in zip(stored.values(), counts, strict=True) for i in range(n)]
    labels = np.array([records.features(index)[label].int64_list.value[0] for index in range(len(names))])
    labelled = np.flatnonzero(labels >= 0)  # Withheld test labels are stored as -1.
    if not len(labelled):
        raise UserError(f"{path} has no labelled images.")
    class_names = list(kept_apart(dict(enumerate(info.features[label].names))).values())
    classes, numbers = np.unique(np.array(class_names, dtype=object), return_inverse=True)
    whole = ImageSet(names, numbers[labels].astype(np.int32), classes.tolist(), records)

    def take(indices: np.ndarray) -> ImageSet:
        return whole.take(indices[np.argsort(whole.labels[indices], kind="stable")])

    parts = np.split(labelled, np.searchsorted(labelled, np.cumsum(counts)[:-1]))
    splits = {split: take(part) for split, part in zip(stored, parts, strict=True) if len(part)}
    # TFDS mostly splits by image, but few-shot splits must not share classes. Such splits are merged.
    pairs = itertools.combinations([set(images.classes) for images in splits.values()], 2)
    if len(splits) == 1 or not splits.keys() <= set(SPLITS) or any(a & b for a, b in pairs):
        splits = {WHOLE: take(labelled)}
    return Dataset(path, "TensorFlow Datasets", splits)


@dataclasses.dataclass
class _TfdsImages:
    """The encoded images of a prepared data set."""

    examples: Shards
    key: str

    def features(self, index: int) -> Any:
        # TFDS's own way to parse without decoding imports TensorFlow.
        from tensorflow_datasets.proto import tf_example_pb2

        return tf_example_pb2.Example.FromString(self.examples[index]).features.feature

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> bytes:
        return self.features(index)[self.key].bytes_list.value[0]


def _shards(builder: Any, splits: Iterable[str]) -> Shards:
    """Returns the records of these splits in order. TFDS's own reader would make a request for each."""
    # A data set may be prepared in several formats, so the builder is opened again for this one's file names.
    info = _import_tfds().builder_from_directory(builder.data_path, file_format="array_record").info
    counts: dict[epath.Path, int] = {}
    for name in splits:
        split = info.splits[name]
        counts.update(zip(map(locate, split.filepaths), split.shard_lengths, strict=True))
    return Shards(counts, remedy="Copy or prepare the data set again.")


def _feature(info: Any, usual: str, kind: type) -> str:
    """Returns the key of the feature of type `kind`: the one called `usual`, or else the only one."""
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    if usual not in keys and len(keys) != 1:
        raise UserError(f"The TFDS data set {info.name} needs one {usual} feature, but has {keys or 'none'}.")
    return usual if usual in keys else keys[0]


def _prepare(name: str) -> str:
    return f"tfds build {name} --file_format=array_record"


def _import_tfds() -> Any:
    array_record()  # On Windows this refuses, where installing the extra would not help.
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise UserError("TensorFlow Datasets need the tfds extra: pip install 'fsljax[tfds]'.") from error
    return tensorflow_datasets
