"""One pass over a set's images before any work starts: bad files, sizes and a fingerprint."""

import dataclasses
import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fsljax.data.dataset import ImageSet, Records
from fsljax.data.images import UnreadableImage, decode, measure, read
from fsljax.data.tables import path_key

logger = logging.getLogger(__name__)

MEMORY = 512 * 2**20  # Bytes that a set may take up in memory.
THREADS = min(os.cpu_count() or 1, 16)
_SHOWN = 10  # Bad files named in a message.


def survey(images: ImageSet, *, skip_unreadable: bool = False, keep: bool = True) -> ImageSet:
    """Reads every image once and fills `sizes` and `digests`.

    With `keep`, a set that fits in MEMORY stays there: decoded if possible, or else as its files' bytes.
    """
    if images.sizes is not None and images.digests is not None:
        return images
    readable, faults = read_all(images, memory=MEMORY if keep else 0)
    if not faults:
        return readable
    more = [f"And {len(faults) - _SHOWN} more: `fsljax data check` lists them."] * (len(faults) > _SHOWN)
    listing = "\n".join(faults[:_SHOWN] + more)
    if not len(readable):
        raise UnreadableImage(f"{listing}\nNo readable image is left.")
    if not skip_unreadable:
        raise UnreadableImage(f"{listing}\nReplace or remove such files, or pass --skip-unreadable.")
    logger.warning("Skipping %d of %d images.\n%s", len(faults), len(images), listing)
    if lost := sorted(set(images.classes) - set(readable.classes)):
        logger.warning("Classes left with no image: %s.", ", ".join(lost))
    return readable


def read_all(images: ImageSet, *, memory: int = 0) -> tuple[ImageSet, list[str]]:
    """The readable images, surveyed, and a message for each of the others."""
    sizes = np.zeros((len(images), 2), np.int32)
    digests = np.zeros(len(images), np.uint64)
    decoded, encoded = _Cache(memory), _Cache(memory)
    faults: dict[int, str] = {}

    def visit(index: int) -> None:
        name = images.names[index]
        try:
            content = read(images.records[index], name)
            if decoded.overflowed:
                sizes[index] = measure(content, name)
            else:
                image = decode(content, name)
                sizes[index] = image.size
                decoded.add(index, np.asarray(image))
        except UnreadableImage as error:
            faults[index] = str(error)
        else:
            digests[index] = digest(content)
            encoded.add(index, content)

    _in_threads(visit, len(images))
    readable = dataclasses.replace(images, sizes=sizes, digests=digests)
    if faults:
        readable = readable.take(np.setdiff1d(np.arange(len(images)), list(faults)))
    for cache in (decoded, encoded):
        if cache.items:
            readable = dataclasses.replace(readable, records=cache.records())
            break
    return readable, [faults[index] for index in sorted(faults)]


def digest(content: bytes | np.ndarray) -> int:
    stored = content if isinstance(content, bytes) else repr(content.shape).encode() + content.tobytes()
    return int.from_bytes(hashlib.sha256(stored).digest()[:8], "little")


def fingerprint(images: ImageSet) -> str:
    """Changes with any image's name, class or content, but not with where the set lies."""
    digests = np.asarray(survey(images).digests, "<u8")
    names = [path_key(name) for name in (*images.names, *images.classes)]
    content = json.dumps([names, images.labels.tolist()]).encode() + digests.tobytes()
    return hashlib.sha256(content).hexdigest()[:16]


def warn_if_shrunk(images: ImageSet, image_size: int) -> None:
    """COS and SOC crop down to 8% of an image's area, which needs the original's detail."""
    side = int(np.median(np.asarray(survey(images).sizes).min(axis=1)))
    if side <= 1.15 * image_size:  # The centre view's own margin: 92 px for 84, 256 for 224.
        logger.warning(
            "The images are stored at about %d px. At an input size of %d px, COS and SOC will "
            "enlarge small crops that have little detail left. Shrunk copies are the suspected cause of "
            "reported shortfalls of 5 points or more. Use the original images if larger ones exist.",
            side,
            image_size,
        )


class _Cache:
    """Holds everything that it is given, or nothing once that exceeds the budget."""

    def __init__(self, budget: int) -> None:
        self.items: dict[int, Any] = {}
        self._left = budget
        self._lock = threading.Lock()

    @property
    def overflowed(self) -> bool:
        return self._left <= 0

    def add(self, index: int, item: bytes | np.ndarray) -> None:
        with self._lock:
            self._left -= len(item) if isinstance(item, bytes) else item.nbytes
            self.items[index] = item
            if self.overflowed:
                self.items.clear()

    def records(self) -> Records:
        """One array if all images have one shape, and otherwise a list."""
        items = [self.items[index] for index in sorted(self.items)]
        shapes = {getattr(item, "shape", None) for item in items}
        return np.stack(items) if len(shapes) == 1 and None not in shapes else items


def _in_threads(visit: Callable[[int], None], count: int) -> None:
    """Threads pay for large images and slow disks. For thumbnails they only fight over the GIL."""

    def timed(index: int) -> float:
        start = time.perf_counter()
        visit(index)
        return time.perf_counter() - start

    done = 0
    while done < count:
        probe = range(done, min(done + 5, count))
        block = range(probe.stop, min(done + 4096, count))
        if np.median([timed(index) for index in probe]) < 5e-4:
            for index in block:
                visit(index)
        else:
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(visit, block))
        done = block.stop
