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
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from fsljax.classifier import queries
from fsljax.classifier.classifier import Classifier
from fsljax.classifier.photos import Photos
from fsljax.core import storage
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
    shards = list(_read_shards(cache, set(stamps), scale))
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


def _read_shards(cache: Path, wanted: set[str], scale: Scale) -> Iterator[_Shard]:
    """Yields the files of the cache that are still of use, and deletes the others."""
    for file in sorted(cache.glob("*.npz")):
        shard = None
        with contextlib.suppress(UserError):  # A damaged file is made again.
            shard = _read_shard(file)
        if shard and not wanted.isdisjoint(shard.stamps):
            used = shard.embedded.photos.pixel_scale
            if all(list(used[kind]) == list(scale[kind]) for kind in used.keys() & scale.keys()):
                yield shard
                continue
        with contextlib.suppress(OSError):
            file.unlink()


def _read_shard(file: Path) -> _Shard:
    header, arrays = storage.read_arrays(file, _KIND)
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
    row_of = {stamp: row for row, stamp in enumerate(stamp for shard in shards for stamp in shard.stamps)}
    found = {path: row_of[stamp] for stamp, path in paths.items() if stamp in row_of}
    if not found:
        return None
    order = np.array(list(found.values()))
    parts = [shard.embedded.photos for shard in shards]
    blank = np.concatenate([shard.embedded.blank for shard in shards])
    thumbnails = [file for part in parts for file in part.thumbnails]
    photos = Photos(
        names=list(found),
        class_names=[""] * len(found),
        digests=np.concatenate([part.digests for part in parts])[order],
        rows=parts[0].rows.joined(*(part.rows for part in parts[1:]))[order],
        thumbnails=[thumbnails[row] for row in order],
        pixel_scale=scale,
    )
    return EmbeddedFiles(photos, blank[order])
