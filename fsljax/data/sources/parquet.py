"""Reads Parquet files that hold the images themselves, as data sets on the Hugging Face Hub do."""

import dataclasses
import logging
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from fsljax.core.errors import UserError
from fsljax.core.text import abbreviate
from fsljax.data.dataset import SPLITS, WHOLE, ChainedRecords, Dataset, ImageSet
from fsljax.data.labels import columns, ignored_files, label_checks, parquet_tables
from fsljax.data.layout import Layout
from fsljax.data.naming import split_in
from fsljax.data.tree import Tree

logger = logging.getLogger(__name__)

_LOADING = threading.Lock()
_ROWS_AT_ONCE = 32  # One Arrow array holds at most 2 GB of bytes, which a file or a row group may exceed.


def read_among(tree: Tree, layout: Layout) -> Dataset | None:
    """Reads all Parquet files in a scanned folder. Returns None if none of them holds images."""
    files = [file for file in tree.others if file.lower().endswith(".parquet")]
    if dataset := read(tree.root, files, layout):
        ignored_files.warn(tree, used=files)
    return dataset


def read(root: epath.Path, files: Sequence[str], layout: Layout) -> Dataset | None:
    """Reads the given Parquet files under `root`. Returns None if none of them holds images."""
    image_columns = {file: key for file in files if (key := _image_column(root / file, layout))}
    if not image_columns:
        return None
    all_series = sorted(set(map(_series, image_columns)))
    if len(all_series) > 1 and 0 < len(set(map(_split, all_series)) - {None}) < len(all_series):
        raise UserError(
            f"The Parquet files in {root} are more than one train, val and test split: "
            f"{abbreviate(all_series)}. Give a folder that holds only those you want, or one file."
        )
    parts: dict[str, list[ImageSet]] = defaultdict(list)
    for series in all_series:
        shards = {file: key for file, key in image_columns.items() if _series(file) == series}
        for split, images in _read_series(root, shards, _split(series), layout).items():
            parts[split].append(images)
    if not parts:
        first = root / next(iter(image_columns))
        about = parquet_tables.read(first).about_columns()
        raise UserError(f"{first} has no labels. {about} Name their column with --label-column.")
    if len(parts) == 1 or WHOLE in parts:
        parts = {WHOLE: [images for each in parts.values() for images in each]}
    splits = {split: ImageSet.joined(parts[split]) for split in (*SPLITS, WHOLE) if split in parts}
    return Dataset(str(root), "Parquet files", splits)


def _read_series(
    root: epath.Path, shards: dict[str, str], split: str | None, layout: Layout
) -> dict[str, ImageSet]:
    """Reads one series of shards, and returns its labelled images by split.

    `shards` maps each file to its column of images. The files are treated as one table, because a single
    shard may hold too few classes to show which column has the labels.
    """
    tables = [parquet_tables.read(root / file) for file in shards]
    if any(each.titles != tables[0].titles for each in tables):
        raise UserError(f"In {root}, the files {abbreviate(list(shards))} differ in their columns.")
    whole = dataclasses.replace(tables[0], rows=[row for each in tables for row in each.rows])
    notes: list[str] = []
    place = columns.split_place(whole, -1, layout)
    labels = columns.classes(whole, [place], [""], layout, notes) or []
    if layout.skip_multi_label:
        several = set(label_checks.multi_labels(set(labels)))
        labels = ["" if label in several else label for label in labels]
    names = [f"{file}/{n - 1:06d}" for file, each in zip(shards, tables, strict=True) for n, _ in each.rows]
    # The hub stores withheld labels as -1.
    kept = np.array([index for index, label in enumerate(labels) if label not in ("", "-1")], int)
    if len(kept) < len(names):
        which = "no label, or several," if layout.skip_multi_label else "no label"
        notes.append(
            f"Ignoring {len(names) - len(kept):,} images with {which} in {abbreviate(list(shards), 2)}."
        )
    for note in notes:
        logger.warning("%s", note)
    label_checks.check_labels({labels[index]: str(root / names[index]) for index in kept[::-1]}, layout)
    if not len(kept):
        return {}
    counts = [len(each.rows) for each in tables]
    records = ChainedRecords(
        [_ParquetImages(root / f, key, n) for (f, key), n in zip(shards.items(), counts, strict=True)]
    )
    classes, numbers = np.unique(np.array(labels, dtype=object), return_inverse=True)
    images = ImageSet(names, numbers.astype(np.int32), classes.tolist(), records)
    splits = np.array([split or WHOLE] * len(names) if place is None else columns.splits(whole, place))
    return {name: images.take(kept[splits[kept] == name]) for name in set(splits[kept].tolist())}


def _series(file: str) -> str:
    """Returns a shard's path without its number and suffix, which is the same for all shards of a split.

    The paths look like `data/train-00000-of-00002.parquet` or `train/0000.parquet`.
    """
    return re.sub(r"[-_/]?\d+(-of-\d+.*)?$", "", os.path.splitext(file)[0])


def _split(series: str) -> str | None:
    return split_in(os.path.basename(series)) or split_in(series)


def _image_column(path: epath.Path, layout: Layout) -> str | None:
    with parquet_tables.opened(path) as file:
        found = [field.name for field in file.schema_arrow if parquet_tables.holds_images(field)]
    if not found or layout.image_column in found:
        return layout.image_column if found else None
    if not layout.image_column and (len(found) == 1 or "image" in found):
        return "image" if "image" in found else found[0]
    raise UserError(f"{path} has images in the columns {abbreviate(found)}. Name one with --image-column.")


@dataclasses.dataclass
class _ParquetImages:
    """The images of one file, all loaded on first use, because Parquet cannot read a single row."""

    path: epath.Path
    key: str
    count: int
    _images: list[bytes] | None = dataclasses.field(default=None, repr=False)

    @property
    def loaded_bytes(self) -> int:
        """The memory that the images take up once they are loaded, according to the file's metadata."""
        with parquet_tables.opened(self.path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        paths = self.key, f"{self.key}.bytes"
        return sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in paths)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> bytes:
        with _LOADING:
            if self._images is None:
                self._images = list(self._read())
        return self._images[index]

    def _read(self) -> Iterator[bytes]:
        with parquet_tables.opened(self.path) as file:
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[self.key]):
                for cell in batch.column(0).to_pylist():
                    yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""

    def __reduce__(self) -> tuple[type, tuple[epath.Path, str, int]]:
        return _ParquetImages, (self.path, self.key, self.count)
