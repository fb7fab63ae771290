"""Reads and writes fsljax's packed format: a few large ArrayRecord shards of images, and one index."""

import contextlib
import dataclasses
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from fsljax.core import storage
from fsljax.core.errors import StorageError, UserError
from fsljax.core.threads import THREADS
from fsljax.data.boxes import BOXES_FILE, with_boxes
from fsljax.data.dataset import Dataset, ImageSet
from fsljax.data.pixels import images as codec
from fsljax.data.sources.shards import Shards, array_record
from fsljax.data.survey import digest, survey
from fsljax.data.tree import entries

logger = logging.getLogger(__name__)

INDEX = "fsljax-index.npz"
SHARD_BYTES = 256 * 2**20
_KIND = "packed data"
_SUFFIX = ".array_record"
_SHARD_NAME = re.compile(rf"\w+-\d{{5,}}\{_SUFFIX}")
_REMEDY = "Remove the folder, and copy or pack the data set again."
_UNFINISHED = "fsljax-unfinished.txt"
_COLUMNS = ("labels", "sizes", "digests", "boxes")


def read(root: epath.Path) -> Dataset | None:
    """Opens a pack from its index, without reading any image. Returns None if `root` is not a pack."""
    files = storage.entries(root)[1]
    if INDEX not in files:
        if _UNFINISHED in files:
            raise UserError(f"In {root}, packing did not finish. Unless it is still going on, pack it again.")
        if any(file.endswith(f"-00000{_SUFFIX}") for file in files):
            raise UserError(f"{root} has shards but no {INDEX}: copying or packing did not finish. {_REMEDY}")
        return None
    header, arrays = storage.read_arrays(root / INDEX, _KIND)
    splits = {}
    for split, about in header["splits"].items():
        if missing := [shard for shard in about["shards"] if shard not in files]:
            raise UserError(f"{root} lacks the shard {missing[0]}. {_REMEDY}")
        checksums = arrays[f"{split}/checksums"] if header["format"] > 1 else None
        version = storage.checksum(arrays[f"{split}/digests"] if checksums is None else checksums)
        counts = {root / shard: count for shard, count in about["shards"].items()}
        splits[split] = ImageSet(
            names=json.loads(arrays[f"{split}/names"].tobytes()),
            classes=about["classes"],
            records=Shards(counts, remedy=_REMEDY, checksums=checksums, version=version),
            scale=about.get("scale"),
            labels=arrays[f"{split}/labels"],
            sizes=arrays[f"{split}/sizes"],
            digests=arrays[f"{split}/digests"],
            boxes=arrays.get(f"{split}/boxes"),
        )
    return Dataset(str(root), "packed ArrayRecord shards", splits, header["synthetic"])


def pack(
    dataset: Dataset, out: epath.PathLike, *, max_side: int | None = None, skip_unreadable: bool = False
) -> None:
    """Writes a data set as a pack in `out`, which must be new, empty, or left by an unfinished pack.

    Image files are copied byte for byte, and arrays become PNGs. An image with a side longer than `max_side`
    is shrunk and stored as JPEG.
    """
    out = storage.locate(out)
    if max_side is not None and max_side < 1:
        raise UserError(f"--max-side must be at least 1 pixel, not {max_side}.")
    array_record()  # On Windows, this refuses before any image is read.
    with _claimed(out):
        _write_pack(dataset, out, max_side, skip_unreadable)


def _write_pack(dataset: Dataset, out: epath.Path, max_side: int | None, skip_unreadable: bool) -> None:
    splits = {}
    for split, images in dataset.splits.items():
        images = survey(images, skip_unreadable=skip_unreadable, keep=False, among=dataset.splits.values())
        splits[split] = _with_any_boxes(images, dataset)
    about, arrays = {}, {}
    for split, images in splits.items():
        logger.info("Packing %d images of the %s split.", len(images), split)
        images, shards, checksums = _write_split(images, out, split, max_side)
        about[split] = {"classes": list(images.classes), "shards": shards, "scale": images.scale}
        arrays[f"{split}/names"] = np.frombuffer(json.dumps(list(images.names)).encode(), np.uint8)
        arrays[f"{split}/checksums"] = checksums
        arrays |= {f"{split}/{c}": getattr(images, c) for c in _COLUMNS if getattr(images, c) is not None}
    header = {"splits": about, "synthetic": dataset.synthetic, "max_side": max_side}
    # The index is written last, because it marks the pack as complete.
    storage.write_arrays(out / INDEX, _KIND, header, **arrays)


@contextlib.contextmanager
def _claimed(out: epath.Path) -> Iterator[None]:
    """Keeps other commands out of the folder, and marks it as unfinished until the block succeeds.

    If the block fails, a local folder is left as it was found. After a kill, the mark shows that the shards
    are a pack's own, and the next command replaces them.
    """
    _check_free(out)
    local = not storage.in_bucket(out)
    is_new = not storage.exists(out)
    try:
        with storage.locked(out / INDEX, wait=False):
            _check_free(out)  # Another command may have finished in the meantime.
            try:
                storage.write_bytes(out / _UNFINISHED, b"`fsljax data pack` has not finished this folder.\n")
                _remove_shards(out)
                yield
            except BaseException:
                # In a bucket, the shards may by now be those of a command that took over the lease.
                if local and not storage.exists(out / INDEX):
                    _remove_shards(out)
                    storage.remove(out / _UNFINISHED)
                raise
            storage.remove(out / _UNFINISHED)
    finally:
        if local and is_new:
            with contextlib.suppress(OSError):  # It is removed only if it is empty.
                os.rmdir(out)


def _check_free(out: epath.Path) -> None:
    """Raises UserError unless `out` is new, empty, or holds nothing but an unfinished pack."""
    if not storage.exists(out):
        return
    if storage.is_dir(out):
        folders, files = entries(out)
        if _UNFINISHED in files:
            files = [file for file in files if file != _UNFINISHED and not _SHARD_NAME.fullmatch(file)]
        if not folders and not files:
            return
    raise UserError(f"{out} already exists. Remove it, or pack into a new or empty folder.")


def _remove_shards(out: epath.Path) -> None:
    for file in storage.entries(out)[1]:
        if _SHARD_NAME.fullmatch(file) or storage.is_partial(file):
            storage.remove(out / file)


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
    """Writes images from `contents` until the shard is full, and returns how many it wrote."""
    count = size = 0
    with storage.writing_by_name(path) as local, _as_os_error():
        writer = array_record().ArrayRecordWriter(str(local), "group_size:1,uncompressed")
        with contextlib.closing(writer):
            for content in contents:
                writer.write(content)
                count += 1
                size += len(content)
                if size >= SHARD_BYTES:
                    break
    return count


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Raises ArrayRecord's report of a failed write as OSError, with just the system's own reason."""
    try:
        yield
    except RuntimeError as error:
        if failed := re.search(r"\w+\(\) failed: ([^;\[]+)", str(error)):
            raise OSError(failed[1]) from error
        raise


def _save(image: Image.Image, format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.info.clear()  # A colour profile or transparent colour would no longer fit the RGB pixels.
    image.save(buffer, format, **options)
    return buffer.getvalue()
