"""Reads all images once before work starts, to find bad files and to record sizes, digests and the scale."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from fsljax.core import threads
from fsljax.core.progress import unwatched
from fsljax.core.text import path_key
from fsljax.data import copies
from fsljax.data.dataset import SIGNED_SIDE, ImageSet, Records
from fsljax.data.pixels.images import UnreadableImage, is_blank, load, read, shown
from fsljax.data.pixels.scale import FULL_RANGE, Extent, Scale, extent, scale_of, suits

logger = logging.getLogger(__name__)

MEMORY = 512 * 2**20  # The number of bytes that a set may take up in memory.
_SHOWN = 10  # A message names at most this many files.
_PROBES = 32  # This many images are decoded to see whether a set with an index needs a scale.


@dataclasses.dataclass(frozen=True)
class ReadResult:
    """What `read_all` found in a set of images."""

    images: ImageSet  # The readable images, surveyed.
    kept: Int[np.ndarray, " image"]  # The index that each of them had in the set that was read.
    faults: list[str]  # An error message for each of the others.
    signatures: copies.Signatures | None = None  # Those of `images`, if they were asked for and not cached.


def survey(
    images: ImageSet,
    *,
    skip_unreadable: bool = False,
    keep: bool = True,
    scale: Scale | None = None,
    among: Iterable[ImageSet] = (),
    sign: bool = False,
    advance: Callable[[int], None] = unwatched,
) -> ImageSet:
    """Reads every image once, and returns the set with `sizes`, `digests`, `scale` and `blank` filled.

    A set that already has sizes and digests is not read again, unless that is needed to find its scale.
    Unreadable images raise an error, or are left out with `skip_unreadable`. With `keep`, a set that fits in
    `MEMORY` is cached: decoded if possible, and otherwise as its files' bytes. `read_all` explains `scale`,
    `among` and `advance`. Give `sign` if the set's `groups` will be needed, so that a set which is too large
    to cache is not decoded again to find them.
    """
    if images.sizes is not None and images.digests is not None:
        if images.scale is None:
            images = dataclasses.replace(images, scale=_missing_scale(images, among))
        return dataclasses.replace(images, scale={**(images.scale or {}), **scale}) if scale else images
    memory = MEMORY if keep else 0
    result = read_all(images, memory=memory, scale=scale, among=among, sign=sign, advance=advance)
    readable, faults = result.images, result.faults
    if result.signatures is not None and (skip_unreadable or not faults):
        groups = copies.group_copies(result.signatures, readable.digests)
        readable = dataclasses.replace(readable, given_groups=groups)
    if not faults:
        return readable
    listing = "\n".join(faults[:_SHOWN])
    if len(faults) > _SHOWN:
        listing += f"\nAnd {len(faults) - _SHOWN} more: `fsljax data check` lists them."
    if not len(readable):
        raise UnreadableImage(f"{listing}\nNo readable image is left.")
    if not skip_unreadable:
        raise UnreadableImage(f"{listing}\nReplace or remove such files, or pass --skip-unreadable.")
    logger.warning("Skipping %d of %d images.\n%s", len(faults), len(images), listing)
    if lost := sorted(set(images.classes) - set(readable.classes)):
        logger.warning("Classes left with no image: %s.", ", ".join(lost))
    return readable


def read_all(
    images: ImageSet,
    *,
    memory: int = 0,
    scale: Scale | None = None,
    among: Iterable[ImageSet] = (),
    apart: bool = False,
    sign: bool = False,
    advance: Callable[[int], None] = unwatched,
) -> ReadResult:
    """Reads every image, and separates the readable ones from the others.

    It warns of images that are blank, only partly used, or badly suited to `scale`. The images are cached if
    they fit in `memory` bytes. The reading threads call `advance(1)` after each image. With `sign`, the
    result has the signatures for finding near copies, unless the decoded images are cached.

    A frame (an image that is not 8-bit) uses `scale` if that has an entry for its kind. Any other kind gets a
    range chosen from all these images and from the other splits, `among`, which are read only in that case.
    With `apart`, such a frame is scaled by its own values instead, so that no image affects another.
    """
    sizes = np.zeros((len(images), 2), np.int32)
    digests = np.zeros(len(images), np.uint64)
    blank, partial, signed = np.zeros((3, len(images)), bool)
    signatures = np.empty((len(images) if sign else 0, copies.SIDE, copies.SIDE, 3), np.uint8)
    decoded, encoded = _Cache(memory), _Cache(memory)
    faults: dict[int, str] = {}
    extents: dict[int, Extent] = {}
    thumbnails: dict[int, np.ndarray] = {}  # Tested for blankness once the scale is known.

    def visit(index: int) -> None:
        name = images.names[index]
        reduce = 8 if decoded.overflowed else 1  # Pixels that will not be cached need not be full size.
        try:
            content = read(images.records[index], name)
            pixels, sizes[index], partial[index] = load(content, name, reduce, SIGNED_SIDE if sign else 1)
            if isinstance(pixels, np.ndarray):
                extents[index] = extent(pixels)
                thumbnails[index] = pixels[:: len(pixels) // 6 + 1, :: pixels.shape[1] // 6 + 1].copy()
            elif is_blank(pixels):
                blank[index] = reduce == 1 or is_blank(shown(load(content, name).pixels, None))
        except UnreadableImage as error:
            faults[index] = str(error)
        else:
            digests[index] = digest(content)
            encoded.add(index, content)
            if reduce == 1:
                decoded.add(index, np.asarray(pixels))
            elif sign and not isinstance(pixels, np.ndarray):
                signatures[index], signed[index] = copies.signature(pixels), True
        advance(1)

    threads.visit_all(visit, range(len(images)))
    given = scale or {}
    scale = {**(images.scale or {}), **given}
    if not apart and any(kind not in scale for kind, _, _ in extents.values()):
        others = _extents(*(other for other in among if other is not images))
        scale = {**scale_of([*extents.values(), *others]), **scale}
    readable = dataclasses.replace(images, sizes=sizes, digests=digests, scale=scale, blank=blank)
    for index, thumbnail in thumbnails.items():
        if is_blank(shown(thumbnail, {**scale_of([extents[index]]), **scale})):
            blank[index] = is_blank(readable.open(index))

    unsuited = [i for i in sorted(extents) if not blank[i] and not suits(given, *extents[i])]
    _warn(images, np.flatnonzero(blank), "Blank, one colour all over")
    _warn(images, np.flatnonzero(partial), "Only one of several pages, frames or bands is used")
    _warn(images, unsuited, f"Nearly black or much clipped on the scale already set, {json.dumps(given)}")
    kept = np.delete(np.arange(len(images)), list(faults))
    has_signatures = sign and decoded.overflowed
    if has_signatures and not signed[kept].all():
        # These are frames, which need the scale, and the images that were read before the cache overflowed.
        readable.fill_signatures(signatures, kept[~signed[kept]])
    if faults:
        readable = readable.take(kept)
        signatures = signatures[kept] if has_signatures else signatures
    for cache in (decoded, encoded):
        if cache.items:
            readable = dataclasses.replace(readable, records=cache.records())
            break
    return ReadResult(
        images=readable,
        kept=kept,
        faults=[faults[index] for index in sorted(faults)],
        signatures=signatures if has_signatures else None,
    )


def digest(content: bytes | np.ndarray) -> int:
    """Returns a 64-bit hash of an image's stored content."""
    stored = content if isinstance(content, bytes) else repr(content.shape).encode() + content.tobytes()
    return int.from_bytes(hashlib.sha256(stored).digest()[:8], "little")


def fingerprint(images: ImageSet) -> str:
    """Returns a hash of the images' names, classes, content and scale. Moving the set does not change it."""
    images = survey(images)
    digests = np.asarray(images.digests, "<u8")
    names = [path_key(name) for name in (*images.names, *images.classes)]
    content = json.dumps([names, images.labels.tolist()]).encode() + digests.tobytes()
    # A range that equals format 1's is left out, so that fingerprints stored in that format still match.
    if changed := {k: list(v) for k, v in (images.scale or {}).items() if list(v) != FULL_RANGE[k]}:
        content += json.dumps(changed, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def warn_if_shrunk(images: ImageSet, image_size: int) -> None:
    """Warns if the images are stored at little more than the input size.

    Training, COS and SOC crop down to 8% of an image's area, which needs the detail of the original.
    """
    side = int(np.median(np.asarray(survey(images).sizes).min(axis=1)))
    if side <= 1.15 * image_size:  # The margin of the usual centre crop: 84 px of 92, or 224 of 256.
        logger.warning(
            "The images are stored at about %d px. At an input size of %d px, training, COS and SOC will "
            "enlarge small crops that have little detail left. Shrunk copies are the suspected cause of "
            "reported shortfalls of 5 points or more. Use the original images if larger ones exist.",
            side,
            image_size,
        )


def _missing_scale(images: ImageSet, among: Iterable[ImageSet]) -> Scale:
    """Finds the scale of a set whose index has none, such as a pack of format 1.

    Few sets need a scale, so all images are read only if a sample of them contains a frame.
    """
    if not _extents(images.take(np.unique(np.linspace(0, len(images) - 1, _PROBES).astype(int)))):
        return {}
    return scale_of(_extents(images, *(other for other in among if other is not images)))


def _extents(*sets: ImageSet) -> list[Extent]:
    """Returns the extent of every frame in these sets.

    Unreadable files are skipped, because the survey of their own split reports them.
    """
    found = []

    def visit(images: ImageSet, index: int) -> None:
        with contextlib.suppress(UnreadableImage):
            name = images.names[index]
            pixels = load(read(images.records[index], name), name, reduce=8).pixels
            if isinstance(pixels, np.ndarray):
                found.append(extent(pixels))

    for images in sets:
        threads.visit_all(functools.partial(visit, images), range(len(images)))
    return found


def _warn(images: ImageSet, indices: Sequence[int] | np.ndarray, finding: str) -> None:
    if len(indices):
        more = f" and {len(indices) - _SHOWN:,} more" if len(indices) > _SHOWN else ""
        logger.warning("%s: %s%s.", finding, ", ".join(images.names[i] for i in indices[:_SHOWN]), more)


class _Cache:
    """Keeps every item that is added until they fill `budget` bytes, and then drops them all for good."""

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
        """Returns the items in order: as one array if they share a shape and dtype, or else as a list."""
        items = [self.items[index] for index in sorted(self.items)]
        forms = {None if isinstance(item, bytes) else (item.shape, item.dtype) for item in items}
        return np.stack(items) if len(forms) == 1 and None not in forms else items
