"""Chooses the one frame that stands for an animated GIF, PNG, WebP or AVIF.

The first frame will not do, because many animations fade in, or open on a blank or a title.
"""

import numpy as np
from PIL import Image

from fsljax.data.pixels.alpha import to_rgb

FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
# Frames are compared only until one of these limits is reached, so that a long clip is still quick to read.
_MAX_FRAMES, _MAX_PIXELS = 500, 250_000_000
_THUMBNAIL = (8, 8)
_BLANK_RANGE = 8  # A frame is blank if each channel varies by at most this much, as after lossy compression.


def typical_frame(image: Image.Image) -> int:
    """Returns the index of the frame that is most like what a viewer sees over the whole animation.

    That is the medoid of the frames, each weighted by the time for which it is shown. A picture that is shown
    for over half of the time therefore always wins. Blank frames count only if there are no others.

    `image` is left at an arbitrary frame, or in a failed state if a later frame is damaged.
    """
    # An APNG may begin with a still that is never played.
    first = int(image.info.get("default_image", False))
    indices, thumbnails, durations = [], [], []
    count = min(_MAX_FRAMES, max(_MAX_PIXELS // (image.width * image.height), 2))
    for index in range(first, first + count):
        try:
            image.seek(index)
            frame = to_rgb(image)
            thumbnail = frame.resize(_THUMBNAIL, Image.Resampling.BOX)
        except MemoryError:
            raise
        except Exception:  # The animation has ended, or the rest of it is damaged and no viewer shows it.
            break
        if np.ptp(frame.getextrema(), axis=1).max() > _BLANK_RANGE:
            indices.append(index)
            thumbnails.append(np.asarray(thumbnail, np.int16).ravel())
            milliseconds = image.info.get("duration") or 0
            durations.append(milliseconds if milliseconds > 10 else 100)  # Browsers slow such frames down.
    if not indices:
        return 0
    stack, weights = np.stack(thumbnails), np.array(durations)
    return indices[np.argmin([np.abs(stack - one).sum(axis=1) @ weights for one in stack])]
