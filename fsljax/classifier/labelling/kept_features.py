"""Embeds the photos of a folder once, and keeps their features in the user's cache for next time.

Each chunk of photos has its own file, so an interrupted run loses little. A photo is embedded again if its
size or its time of modification changes.
"""

import contextlib
import dataclasses
import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from fsljax.classifier import queries
from fsljax.classifier.classifier import Classifier
from fsljax.classifier.photos import Photos
from fsljax.core import storage, threads
from fsljax.core.errors import StorageError, UserError
from fsljax.core.progress import progress
from fsljax.data import survey
from fsljax.data.dataset import ImageSet
from fsljax.data.pixels.scale import Scale
from fsljax.learners import Rows

logger = logging.getLogger(__name__)

_KIND = "pile features"


class EmbeddedFiles(NamedTuple):
    """Embedded photos that have no classes yet, in the order in which they were listed."""

    photos: Photos
    blank: Bool[np.ndarray, " photo"]


@dataclasses.dataclass(frozen=True)
class _Shard:
    """The content of one file of the cache."""

    stamps: list[str]  # Each photo's path from the folder, size and time of modification.
    embedded: EmbeddedFiles


def embed_files(
    classifier: Classifier, folder: str, paths: Sequence[str], scale: Scale
) -> EmbeddedFiles | None:
    """Returns the readable photos among `paths`, which begin with `folder`, or None if there are none.

    `scale` maps high bit depths to 8 bits. For kinds of image that it lacks, the first photos choose one.
    """
    cache = cache_of(classifier, folder)
    stamps = {stamp: path for path in paths if (stamp := stamp_of(folder, path))}
    shards = list(_read_shards(cache, folder, set(stamps), scale))
    for shard in shards:
        scale = {**shard.embedded.photos.pixel_scale, **scale}
    held = {stamp for shard in shards for stamp in shard.stamps}
    if missing := [stamp for stamp in stamps if stamp not in held]:
        with progress(f"Embedding {folder}", len(missing), "photos") as advance:
            for start in range(0, len(missing), queries.CHUNK):
                chunk = {stamps[stamp]: stamp for stamp in missing[start : start + queries.CHUNK]}
                if new := _embed(classifier, chunk, scale, advance):
                    shards.append(new)
                    scale = new.embedded.photos.pixel_scale
                    write_shard(cache, new.stamps, new.embedded)
    return _joined(shards, stamps, scale)


def cache_of(classifier: Classifier, folder: str) -> Path:
    """Returns the folder of the cache that holds this folder's features from this backbone."""
    key = f"{os.path.realpath(storage.locate(folder))}\n{classifier.feature_space}"
    return storage.cache_folder() / "piles" / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


def stamp_of(folder: str, path: str) -> str | None:
    """Returns a text that changes whenever the file does, or None if the file cannot be found."""
    try:
        status = os.stat(os.path.expanduser(path))
    except OSError as error:
        logger.warning("Leaving out %s: %s.", path, error.strerror)
        return None
    return f"{path.removeprefix(folder).lstrip('/')}\n{status.st_size} {status.st_mtime_ns}"


def write_shard(cache: Path, stamps: list[str], embedded: EmbeddedFiles) -> None:
    """Adds a file to the cache. A cache that cannot be written only costs time at the next start."""
    photos = embedded.photos
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)  # The thumbnails are private.
        storage.write_arrays(
            cache / f"{uuid.uuid4().hex}.npz",
            _KIND,
            {"stamps": stamps, "pixel_scale": photos.pixel_scale},
            **photos.rows.arrays(),
            digests=photos.digests,
            blank=embedded.blank,
            thumbnails=np.frombuffer(b"".join(photos.thumbnails), np.uint8),
            thumbnail_ends=np.cumsum([len(file) for file in photos.thumbnails]),
        )
    except (OSError, StorageError) as error:
        logger.warning("The features will not be kept for next time. %s", error)


def _read_shards(cache: Path, folder: str, wanted: set[str], scale: Scale) -> Iterator[_Shard]:
    """Yields the files of the cache that hold wanted photos, and deletes those that are of no more use."""
    files = sorted(cache.glob("*.npz"))
    with ThreadPoolExecutor(threads.THREADS) as pool:
        shards = list(pool.map(_read_shard, files))
    for file, shard in zip(files, shards, strict=True):
        if shard and not wanted.isdisjoint(shard.stamps):
            used = shard.embedded.photos.pixel_scale
            if all(list(used[kind]) == list(scale[kind]) for kind in used.keys() & scale.keys()):
                yield shard
                continue
        elif shard and any(_is_current(folder, stamp) for stamp in shard.stamps):
            continue  # A pile and its support may be different photos of one folder.
        with contextlib.suppress(OSError):
            file.unlink()


def _is_current(folder: str, stamp: str) -> bool:
    path = os.path.join(folder, stamp.rpartition("\n")[0])
    return os.path.isfile(os.path.expanduser(path)) and stamp_of(folder, path) == stamp


def _read_shard(file: Path) -> _Shard | None:
    try:
        header, arrays = storage.read_arrays(file, _KIND)
    except UserError:  # A damaged file is made again.
        return None
    files = np.split(arrays["thumbnails"], arrays["thumbnail_ends"][:-1])
    photos = Photos(
        names=header["stamps"],
        class_names=[""] * len(files),
        digests=arrays["digests"],
        rows=Rows.from_arrays(arrays),
        thumbnails=[part.tobytes() for part in files],
        pixel_scale=dict(header["pixel_scale"]),
    )
    return _Shard(header["stamps"], EmbeddedFiles(photos, arrays["blank"]))


def _embed(
    classifier: Classifier, stamps: dict[str, str], scale: Scale, advance: Callable[[int], None]
) -> _Shard | None:
    """Reads and embeds the files that are the keys of `stamps`, and warns of those that are unreadable."""
    paths = list(stamps)
    files = [str(storage.locate(path)) for path in paths]
    listed = ImageSet(names=paths, labels=np.zeros(len(paths), np.int32), classes=[""], records=files)
    read = survey.read_all(listed, memory=survey.MEMORY // 8, scale=scale)
    for fault in read.faults:
        logger.warning("%s", fault)
    advance(len(read.faults))
    if not len(read.images):
        return None
    photos = classifier.embed_photos(read.images, advance)
    blank = dict(zip(read.images.names, np.asarray(read.images.blank), strict=True))
    embedded = EmbeddedFiles(photos, np.array([blank[name] for name in photos.names]))
    return _Shard([stamps[name] for name in photos.names], embedded)


def _joined(shards: list[_Shard], paths: dict[str, str], scale: Scale) -> EmbeddedFiles | None:
    """Returns the photos of the shards whose stamps are keys of `paths`, in that order."""
    place_of = {
        stamp: (number, row) for number, shard in enumerate(shards) for row, stamp in enumerate(shard.stamps)
    }
    found = {path: place_of[stamp] for stamp, path in paths.items() if stamp in place_of}
    if not found:
        return None
    numbers, rows = np.transpose(list(found.values()))

    def gathered(*arrays: np.ndarray) -> np.ndarray:
        """Takes one array from each shard. Joining them and then reordering would copy everything twice."""
        result = np.empty((len(found), *arrays[0].shape[1:]), arrays[0].dtype)
        for number, array in enumerate(arrays):
            result[numbers == number] = array[rows[numbers == number]]
        return result

    parts = [shard.embedded.photos for shard in shards]
    photos = Photos(
        names=list(found),
        class_names=[""] * len(found),
        digests=gathered(*(part.digests for part in parts)),
        rows=jax.tree.map(gathered, *(part.rows for part in parts)),
        thumbnails=[parts[number].thumbnails[row] for number, row in found.values()],
        pixel_scale=scale,
    )
    return EmbeddedFiles(photos, gathered(*(shard.embedded.blank for shard in shards)))
