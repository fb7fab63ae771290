"""Reads and writes fsljax's packed format: a few large ArrayRecord shards of images, and one index."""

import bisect
import contextlib
import dataclasses
import io
import itertools
import json
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from fsljax.core import storage
from fsljax.core.errors import DamagedFile, StorageError, UserError
from fsljax.core.threads import THREADS
from fsljax.data.boxes import BOXES_FILE, with_boxes
from fsljax.data.dataset import Dataset, ImageSet
from fsljax.data.pixels import images as codec
from fsljax.data.sources.folders import entries
from fsljax.data.survey import digest, survey

logger = logging.getLogger(__name__)

INDEX = "fsljax-index.npz"
SHARD_BYTES = 256 * 2**20
_KIND = "packed data"
_SUFFIX = ".array_record"
_COLUMNS = ("labels", "sizes", "digests", "boxes")


def read(root: epath.Path) -> Dataset | None:
    """Opens a pack from its index, without reading any image. Returns None if `root` is not a pack."""
    files = storage.entries(root)[1]
    if INDEX not in files:
        if any(file.endswith(f"-00000{_SUFFIX}") for file in files):
            raise UserError(f"{root} has shards but no {INDEX}: packing did not finish. Pack it again.")
        return None
    header, arrays = storage.read_arrays(root / INDEX, _KIND)
    splits = {}
    for split, about in header["splits"].items():
        if missing := [shard for shard in about["shards"] if shard not in files]:
            raise UserError(f"{root} lacks the shard {missing[0]}. Copy or pack the data set again.")
        checksums = arrays[f"{split}/checksums"] if header["format"] > 1 else None
        version = storage.checksum(arrays[f"{split}/digests"] if checksums is None else checksums)
        splits[split] = ImageSet(
            names=json.loads(arrays[f"{split}/names"].tobytes()),
            classes=about["classes"],
            records=_Shards(root, dict(about["shards"]), checksums, version),
            scale=about.get("scale"),
            **{column: arrays[f"{split}/{column}"] for column in _COLUMNS if f"{split}/{column}" in arrays},
        )
    return Dataset(str(root), "packed ArrayRecord shards", splits, header["synthetic"])


def pack(
    dataset: Dataset, out: epath.PathLike, *, max_side: int | None = None, skip_unreadable: bool = False
) -> None:
    """Writes a data set as a pack in the new or empty folder `out`.

    Image files are copied byte for byte, and arrays become PNGs. An image with a side longer than `max_side`
    is shrunk and stored as JPEG.
    """
    out = storage.locate(out)
    if max_side is not None and max_side < 1:
        raise UserError(f"--max-side must be at least 1 pixel, not {max_side}.")
    if storage.exists(out) and not (storage.is_dir(out) and entries(out) == ([], [])):
        raise UserError(f"{out} already exists. Pack into a new or empty folder.")
    splits = {}
    for split, images in dataset.splits.items():
        images = survey(images, skip_unreadable=skip_unreadable, keep=False, among=dataset.splits.values())
        splits[split] = _with_any_boxes(images, dataset)
    about, arrays = {}, {}
    for split, images in splits.items():
        logger.info("Packing %d images of the %s split.", len(images), split)
        try:
            images, shards, checksums = _write_split(images, out, split, max_side)
        except (OSError, RuntimeError) as error:  # ArrayRecord raises the latter.
            raise StorageError(f"Cannot write {out}: {error}. Remove it before packing again.") from error
        about[split] = {"classes": list(images.classes), "shards": shards, "scale": images.scale}
        arrays[f"{split}/names"] = np.frombuffer(json.dumps(list(images.names)).encode(), np.uint8)
        arrays[f"{split}/checksums"] = checksums
        arrays |= {f"{split}/{c}": getattr(images, c) for c in _COLUMNS if getattr(images, c) is not None}
    header = {"splits": about, "synthetic": dataset.synthetic, "max_side": max_side}
    # The index is written last, because it marks the pack as complete.
    storage.write_arrays(out / INDEX, _KIND, header, **arrays)


class _Shards:
    """The records of one packed split.

    Each shard is opened on first use, and again after unpickling. A shard in a bucket is downloaded first.
    """

    def __init__(self, root: epath.Path, counts: dict[str, int], checksums: np.ndarray | None, version: str):
        self._paths = [root / name for name in counts]
        self._checksums = checksums
        self._version = version
        self._starts = [0, *itertools.accumulate(counts.values())]
        self._open: dict[int, tuple[os.PathLike, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_open": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]  # Checks the bounds and resolves a negative index.
        shard = bisect.bisect_right(self._starts, index) - 1
        file, reader = self._open.get(shard) or self._open.setdefault(shard, self._opened(shard))
        try:
            (content,) = reader.read([index - self._starts[shard]])
        except (RuntimeError, IndexError) as error:
            raise self._fault(shard, file) from error
        if self._checksums is not None and zlib.crc32(content) != self._checksums[index]:
            raise self._fault(shard, file)  # ArrayRecord's own hashes accept an intact shard of another pack.
        return content

    def _opened(self, shard: int) -> tuple[os.PathLike, Any]:
        from array_record.python.array_record_module import ArrayRecordReader

        file = storage.local_copy(self._paths[shard], self._version)
        storage.read_bytes(file, 1)  # Reports a permission error as such, and not as a damaged shard.
        reader = ArrayRecordReader(str(file), "readahead_buffer_size:0", file_reader_buffer_size=2**15)
        if not reader.ok() or reader.num_records() != self._starts[shard + 1] - self._starts[shard]:
            raise self._fault(shard, file)
        return file, reader

    def _fault(self, shard: int, file: os.PathLike) -> DamagedFile:
        """Returns the error for a damaged shard. A downloaded copy is removed, so that a retry fetches it."""
        path = self._paths[shard]
        self._open.pop(shard, None)
        if not storage.in_bucket(path):
            return DamagedFile(f"The shard {path} is damaged. Copy or pack the data set again.")
        storage.remove(file)
        return DamagedFile(
            f"The shard {path} is damaged, or this host's copy was. Try again; if that fails, pack again."
        )


def _with_any_boxes(images: ImageSet, dataset: Dataset) -> ImageSet:
    path = storage.locate(dataset.path) / BOXES_FILE
    try:
        return with_boxes(images, path) if images.boxes is None and storage.exists(path) else images
    except StorageError:
        raise
    except UserError as error:
        logger.warning("Packing without boxes. %s", error)
        return images


def _write_split(
    images: ImageSet, out: epath.Path, split: str, max_side: int | None
) -> tuple[ImageSet, dict[str, int], np.ndarray]:
    """Writes the shards of one split.

    Returns the set with its sizes and digests as stored, the number of images in each shard, and each
    record's CRC-32.
    """
    sizes, digests = np.array(images.sizes), np.array(images.digests)
    checksums: list[int] = []

    def encode(index: int) -> bytes:
        if max_side is None or sizes[index].max() <= max_side:
            content = codec.read(images.records[index], images.names[index])
            return content if isinstance(content, bytes) else _save(images.open(index), "PNG")
        factor = sizes[index].max() / max_side
        sizes[index] = np.maximum(np.rint(sizes[index] / factor), 1)
        image = images.open(index, reduce=max(int(factor / 2), 1))
        image = image.resize(tuple(sizes[index].tolist()), Image.Resampling.LANCZOS)
        content = _save(image, "JPEG", quality=95, subsampling=0)
        digests[index] = digest(content)
        return content

    def in_order(pool: ThreadPoolExecutor) -> Iterator[bytes]:
        for start in range(0, len(images), 4 * THREADS):  # `map` over all would hold the set in memory.
            for content in pool.map(encode, range(start, min(start + 4 * THREADS, len(images)))):
                checksums.append(zlib.crc32(content))
                yield content

    shards: dict[str, int] = {}
    with ThreadPoolExecutor(THREADS) as pool:
        contents = in_order(pool)
        while sum(shards.values()) < len(images):
            name = f"{split}-{len(shards):05d}{_SUFFIX}"
            shards[name] = _write_shard(contents, out / name)
    return dataclasses.replace(images, sizes=sizes, digests=digests), shards, np.array(checksums, np.uint32)


def _write_shard(contents: Iterator[bytes], path: epath.Path) -> int:
    """Writes images from `contents` until the shard is full, and returns how many it wrote.

    The shard goes through a temporary file, because the writer needs a local one and `path` may be in a
    bucket.
    """
    from array_record.python.array_record_module import ArrayRecordWriter

    count = size = 0
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, path.name)
        with contextlib.closing(ArrayRecordWriter(local, "group_size:1,uncompressed")) as writer:
            for content in contents:
                writer.write(content)
                count += 1
                size += len(content)
                if size >= SHARD_BYTES:
                    break
        with open(local, "rb") as source, storage.writing(path) as target:
            shutil.copyfileobj(source, target)
    return count


def _save(image: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.info.clear()  # A colour profile or transparent colour would no longer fit the RGB pixels.
    image.save(buffer, format, **options)
    return buffer.getvalue()
