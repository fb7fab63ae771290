"""Decides whether an image, its storage or a lack of memory is to blame when the image cannot be read.

Only `UnreadableImage` lets a command go on without the image, so it must never be raised for a sound file.
"""

import errno

import numpy as np
from PIL import UnidentifiedImageError

from fsljax.core.errors import OutOfMemory, StorageError, UserError, is_out_of_memory

# These errors concern one file. Any other, such as that of a dropped mount, may pass or may hit every file.
_FAULTS_OF_THE_FILE = {
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EACCES,
    errno.EPERM,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EINVAL,
}
# Decoding needs at most about this much memory: some bytes for each pixel, and some for the codec itself.
_BYTES_A_PIXEL, _CODEC_BYTES = 16, 2**25


class UnreadableImage(UserError):
    """An image is missing, damaged or in a format that fsljax cannot decode."""


def unreadable(name: str, reason: object) -> UnreadableImage:
    return UnreadableImage(f"Cannot read the image {name}: {str(reason).strip().rstrip('.')}.")


def out_of_memory(name: str) -> OutOfMemory:
    return OutOfMemory(
        f"There is not enough memory to decode {name}. That is no sign of damage. Free some memory or raise "
        "its limit, and run the command again."
    )


def of_reading(error: OSError | MemoryError, name: str) -> UserError:
    """Returns the error to raise when a local image file cannot be opened or read."""
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        return out_of_memory(name)
    if error.errno in _FAULTS_OF_THE_FILE:
        return unreadable(name, error.strerror)
    return StorageError(
        f"The storage failed while {name} was being read: {error.strerror or error}. The image may be "
        "intact. Check the disk or the connection, and run the command again."
    )


def of_decoding(error: Exception, name: str, pixel_count: int) -> UserError:
    """Returns the error to raise when a decoder fails on an image whose header gives `pixel_count`.

    Several codecs report a failed allocation just as they report damage: libjpeg as a "broken data stream",
    and libwebp as a decoder that it "could not create". The image is therefore blamed only if there is memory
    enough to decode it.
    """
    if is_out_of_memory(error):
        return out_of_memory(name)
    if "truncated" not in str(error).lower() and not _can_allocate(pixel_count):
        return out_of_memory(name)
    if isinstance(error, UnidentifiedImageError):
        return unreadable(name, "it is damaged, or not in a supported format")
    return unreadable(name, error)


def webp_pixel_count(content: bytes) -> int:
    """Returns the number of pixels that a WebP file declares, or 0 for any other content.

    Pillow cannot tell, because it allocates a WebP's pixels as soon as it opens the file.
    """

    def number(start: int, stop: int) -> int:
        return int.from_bytes(content[start:stop], "little")

    match content[8:16]:
        case b"WEBPVP8 ":
            return (number(26, 28) & 0x3FFF) * (number(28, 30) & 0x3FFF)
        case b"WEBPVP8L":
            return ((number(21, 25) & 0x3FFF) + 1) * ((number(21, 25) >> 14 & 0x3FFF) + 1)
        case b"WEBPVP8X":
            return (number(24, 27) + 1) * (number(27, 30) + 1)
    return 0


def _can_allocate(pixel_count: int) -> bool:
    try:
        np.empty(_CODEC_BYTES + _BYTES_A_PIXEL * pixel_count, np.uint8)  # Untouched, so it costs nothing.
    except MemoryError:
        return False
    return True
